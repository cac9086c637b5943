"""Runs one completion or chat on the engine, and streams or collects its answers."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, closing
from operator import itemgetter

import anyio
import msgspec
from starlette.types import Send

from asyncllm.async_llm import AsyncLLM
from asyncllm.lora.request import LoRARequest
from asyncllm.outputs import RequestOutput
from asyncllm.server.answer import Answer, Json
from asyncllm.server.errors import error_body
from asyncllm.server.trace import current_trace
from asyncllm.server.turns import encode_in_turns, in_turns

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_EVENT = b"data: %b\n\n"
_encode = msgspec.json.Encoder().encode

Stream = AsyncIterator[RequestOutput]


async def reply(llm: AsyncLLM, answer: Answer, lora_request: LoRARequest | None, send: Send) -> Json | None:
    """The whole response, or None once it has been streamed. Cancelling this aborts the request."""
    trace = current_trace.get()
    trace.note = ", the client left"  # unless this ends in another way
    with ExitStack() as opened:
        streams = []
        async for index, prompt in in_turns(enumerate(answer.prompts)):
            stream = await llm.submit(
                prompt,
                answer.params,
                f"{answer.id}-{index}",
                lora_request=lora_request,
                priority=answer.request.priority,
                tokenization_kwargs=answer.tokenization_kwargs,
            )
            stream.describe_logprobs_lazily()
            streams.append(opened.enter_context(closing(stream)))
        if not answer.request.stream:
            return await _collect(answer, streams)
        await _stream(answer, streams, send)
    return None


async def _collect(answer: Answer, streams: Sequence[Stream]) -> Json:
    choices = []
    async for index, stream in in_turns(enumerate(streams)):
        async for output in stream:
            choices += answer.choices(index, output)
    _note_usage(answer)
    message = answer.message(sorted(choices, key=itemgetter("index")), with_usage=True)
    return message | {"choices": iter(message["choices"])}


async def _stream(answer: Answer, streams: Sequence[Stream], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
    last = b""
    try:
        if len(streams) == 1:  # nearly always, and not worth a task
            await _forward(answer, 0, streams[0], send)
        else:
            async with anyio.create_task_group() as group:
                for index, stream in enumerate(streams):
                    group.start_soon(_forward, answer, index, stream, send)
    except Exception as error:
        last = _EVENT % _encode(error_body(error))
    else:
        _note_usage(answer)
        if answer.request.stream_options.include_usage:
            last = _EVENT % _encode(answer.message([], with_usage=True))
    await send({"type": "http.response.body", "body": last + _EVENT % b"[DONE]"})


async def _forward(answer: Answer, index: int, stream: Stream, send: Send) -> None:
    with_usage = bool(answer.request.stream_options.continuous_usage_stats)
    plain = answer.params.logprobs is None and answer.params.n == 1
    async for output in stream:
        events = []  # each has one choice, as many clients read only the first
        if plain:
            for choice in answer.choices(index, output):
                events.append(_EVENT % _encode(answer.message([choice], with_usage=with_usage)))
        else:
            async for choice in in_turns(answer.choices(index, output)):
                events.append(_EVENT % await encode_in_turns(answer.message([choice], with_usage=with_usage)))
        if events:
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})


def _note_usage(answer: Answer) -> None:
    usage = answer.usage()
    prompt = f"{usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached)"
    current_trace.get().note = f", {prompt}, {usage['completion_tokens']} generated"
