"""Runs one HTTP request on the engine, for as long as its client stays."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from operator import itemgetter

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from asyncllm.async_llm import AsyncLLM
from asyncllm.lora.request import LoRARequest
from asyncllm.outputs import RequestOutput
from asyncllm.server.answer import Answer, Json
from asyncllm.server.errors import JsonResponse, error_body, error_response
from asyncllm.server.protocol import in_turns

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_encode = msgspec.json.Encoder().encode


class WhileConnected(Response):
    """Cancels its work if the client leaves. `work` returns the response to send, or None if it has sent its own."""

    def __init__(self, work: Callable[[Send], Awaitable[Response | None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope)
            try:
                whole = await self._work(send)
            except Exception as error:
                whole = error_response(error)
            if whole is not None:
                await whole(scope, receive, send)
            group.cancel_scope.cancel()


class Reply(WhileConnected):
    """It opens the engine's streams itself, so that they are closed however the response ends."""

    def __init__(self, llm: AsyncLLM, answer: Answer, lora_request: LoRARequest | None) -> None:
        super().__init__(self._run)
        self._llm = llm
        self._answer = answer
        self._lora_request = lora_request

    async def _run(self, send: Send) -> Response | None:
        with ExitStack() as opened:
            streams = await self._open(opened)
            if not self._answer.request.stream:
                return await self._collect(streams)
            await self._stream(streams, send)
        return None

    async def _open(self, opened: ExitStack) -> Sequence[AsyncIterator[RequestOutput]]:
        answer = self._answer
        streams = []
        async for index, prompt in in_turns(answer.prompts):
            stream = await self._llm.add_request(
                prompt,
                answer.params,
                f"{answer.id}-{index}",
                lora_request=self._lora_request,
                priority=answer.request.priority,
                tokenization_kwargs=answer.tokenization_kwargs,
            )
            streams.append(opened.enter_context(closing(stream)))
        return streams

    async def _collect(self, streams: Sequence[AsyncIterator[RequestOutput]]) -> Response:
        choices = []
        for index, stream in enumerate(streams):
            async for output in stream:
                choices += self._answer.choices(index, output)
        return JsonResponse(self._answer.message(sorted(choices, key=itemgetter("index")), with_usage=True))

    async def _stream(self, streams: Sequence[AsyncIterator[RequestOutput]], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        last = b""
        try:
            async with anyio.create_task_group() as group:
                for index, stream in enumerate(streams):
                    group.start_soon(self._forward, index, stream, send)
        except Exception as error:
            last = _event(error_body(error))
        else:
            if self._answer.request.stream_options.include_usage:
                last = _event(self._answer.message([], with_usage=True))
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    async def _forward(self, index: int, stream: AsyncIterator[RequestOutput], send: Send) -> None:
        answer = self._answer
        with_usage = bool(answer.request.stream_options.continuous_usage_stats)
        async for output in stream:
            events = b""
            for choice in answer.choices(index, output):  # many clients read only the first choice of a chunk
                events += _event(answer.message([choice], with_usage=with_usage))
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})


def _event(message: Json) -> bytes:
    return b"data: %b\n\n" % _encode(message)


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
