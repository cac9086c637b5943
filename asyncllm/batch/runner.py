"""Runs a backlog's requests, enough at once to keep the engine's batches full and no more."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asyncllm.batch.lines import Line
from asyncllm.batch.output import Output
from asyncllm.llm import AsyncLLM
from asyncllm.server.local import LocalClient

MAX_OPEN_BYTES = 32 * 2**20  # of the bodies of the open requests
# The job bounds its own requests, so the server's limits would only turn good lines into errors.
_NO_LIMITS = {"max_num_queued_reqs": 2**31, "request_memory_bytes": 2**50, "response_store_bytes": 0}


async def run_lines(
    llm: AsyncLLM,
    app_options: Mapping[str, Any],
    lines: Iterable[Line],
    most_open: int,
    output: Output,
    advance: Callable[[], object],
) -> None:
    """If the engine dies, this raises, and the lines that it did not answer get no record. A later run takes them."""
    client = LocalClient(llm, **{**app_options, **_NO_LIMITS})
    open_requests, open_bytes, one_has_ended = 0, 0, asyncio.Event()

    async def run(line: Line) -> None:
        nonlocal open_requests, open_bytes
        body, request_id, failure = await client.post(line.url, line.body)
        if failure:
            await llm.check_health()
        output.write_response(line, failure.status if failure else 200, request_id, body, failure and failure.message)
        advance()
        open_requests, open_bytes = open_requests - 1, open_bytes - len(line.body)
        one_has_ended.set()

    try:
        async with asyncio.TaskGroup() as group:
            for line in lines:
                while open_requests >= most_open or open_bytes >= MAX_OPEN_BYTES:
                    one_has_ended.clear()
                    await one_has_ended.wait()
                open_requests, open_bytes = open_requests + 1, open_bytes + len(line.body)
                group.create_task(run(line))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
