"""Runs one completion or chat on the engine, and streams or collects its answers."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from functools import partial
from operator import call, itemgetter

import anyio
import msgspec
from starlette.types import Send

from asyncllm.engine.requests.footprint import held_bytes, most_copied_bytes
from asyncllm.engine.requests.request import RequestStream
from asyncllm.llm import AsyncLLM
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.errors import error_body
from asyncllm.server.http.json_writer import in_chunks, json_pieces
from asyncllm.server.http.time_slices import in_turns
from asyncllm.server.http.trace import current_trace
from asyncllm.server.openai.choices import Answer, Json
from asyncllm.types.lora_request import LoRARequest

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
)
_EVENT = b"data: %b\n\n"
_encode = msgspec.json.Encoder(enc_hook=call).encode


async def reply(llm: AsyncLLM, answer: Answer, lora_request: LoRARequest | None, send: Send) -> Json | None:
    """The whole response, or None once it has been streamed. Cancelling this aborts the request."""
    trace = current_trace.get()
    trace.note = ", the client left"  # unless this ends in another way
    streams: list[RequestStream] = []
    try:
        await _submit(llm, answer, lora_request, streams)
        if not answer.request.stream:
            with current_charge.get().growing(partial(_held_bytes, streams)):
                return await _collect(answer, streams)
        await _Events(answer, send).stream(streams)
    finally:
        _close(streams)
    return None


async def _submit(
    llm: AsyncLLM, answer: Answer, lora_request: LoRARequest | None, streams: list[RequestStream]
) -> None:
    charge = current_charge.get()
    size = charge.body_size
    async for index, prompt in in_turns(enumerate(answer.prompts)):
        if answer.params.n > 1:  # each answer copies the prompt, which is too much to do first and refuse after
            await charge.reserve(size + most_copied_bytes(prompt, answer.params.n, llm.max_model_len))
        stream = await llm.submit(
            prompt,
            answer.params,
            f"{answer.id}-{index}",
            lora_request=lora_request,
            priority=answer.request.priority,
            tokenization_kwargs=answer.tokenization_kwargs,
        )
        streams.append(stream)
        stream.describe_logprobs_lazily()
        size += held_bytes(stream)
        charge.grow_to(size)
    charge.resize(size)


def _close(streams: list[RequestStream]) -> None:
    while streams:
        streams.pop().close()


def _held_bytes(streams: Sequence[RequestStream]) -> int:
    return sum(map(held_bytes, streams))


async def _collect(answer: Answer, streams: Sequence[RequestStream]) -> Json:
    choices = []
    async for index, stream in in_turns(enumerate(streams)):
        async for output in stream:
            choices += answer.choices(index, output)
    _note_usage(answer)
    message = answer.message(sorted(choices, key=itemgetter("index")), with_usage=True)
    return message | {"choices": iter(message["choices"])}


class _Events:
    """Server-sent events. Each has one choice, as many clients read only the first."""

    def __init__(self, answer: Answer, send: Send) -> None:
        self._answer = answer
        self._send = send
        self._message = partial(answer.message, with_usage=bool(answer.request.stream_options.continuous_usage_stats))
        self._is_mid_event = False

    async def stream(self, streams: list[RequestStream]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        answer, last = self._answer, b""
        try:
            with current_charge.get().growing(partial(_held_bytes, streams)):
                await self._forward_all(streams)
        except Exception as error:
            _close(streams)  # now, as the client may be slow to take the last event
            last = b"\n\n" * self._is_mid_event + _EVENT % _encode(error_body(error))
        else:
            _note_usage(answer)
            if answer.request.stream_options.include_usage:
                last = _EVENT % _encode(answer.message([], with_usage=True))
        await self._send({"type": "http.response.body", "body": last + _EVENT % b"[DONE]"})

    async def _forward_all(self, streams: Sequence[RequestStream]) -> None:
        params = self._answer.params
        is_plain = params.logprobs is None and params.n == 1
        forward = self._forward_whole if is_plain else partial(self._forward_in_chunks, anyio.Lock(fast_acquire=True))
        if len(streams) == 1:  # nearly always, and not worth a task
            return await forward(0, streams[0])
        async with anyio.create_task_group() as group:
            for index, stream in enumerate(streams):
                group.start_soon(forward, index, stream)

    async def _forward_whole(self, index: int, stream: RequestStream) -> None:
        async for output in stream:
            for choice in self._answer.choices(index, output):
                event = _EVENT % _encode(self._message([choice]))
                await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _forward_in_chunks(self, writing: anyio.Lock, index: int, stream: RequestStream) -> None:
        async for output in stream:
            async with writing, aclosing(in_chunks(self._pieces(self._answer.choices(index, output)))) as chunks:
                async for chunk, more in chunks:
                    if chunk:
                        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
                    self._is_mid_event = more

    def _pieces(self, choices: list[Json]) -> Iterator[bytes]:
        for choice in choices:
            yield b"data: "
            yield from json_pieces(self._message([choice]))
            yield b"\n\n"


def _note_usage(answer: Answer) -> None:
    usage = answer.usage()
    prompt = f"{usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached)"
    current_trace.get().note = f", {prompt}, {usage['completion_tokens']} generated"
