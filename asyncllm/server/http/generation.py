"""Runs a request's prompts on the engine, charges their memory, and streams or collects the answers for any API."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from functools import partial
from operator import call
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec
from starlette.types import Send

from asyncllm.engine.requests.footprint import held_bytes, most_copied_bytes
from asyncllm.engine.requests.request import RequestStream
from asyncllm.llm import AsyncLLM
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.json_writer import in_chunks
from asyncllm.server.http.response_writer import ResponseWriter, UsageCounter, event_pieces
from asyncllm.server.http.time_slices import in_turns
from asyncllm.server.http.trace import current_trace
from asyncllm.types.inputs import PromptType
from asyncllm.types.lora_request import LoRARequest
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # without it, nginx holds the events back
)
_encode = msgspec.json.Encoder(enc_hook=call).encode

_Body = TypeVar("_Body")


class Generation(NamedTuple):
    """What one HTTP request asks of the engine. It is streamed if `params` asks for delta outputs."""

    id: str
    prompts: Sequence[PromptType]
    params: SamplingParams
    adapter: LoRARequest | None
    priority: int
    tokenization_kwargs: Mapping[str, Any] | None = None


class GenerationRunner:
    def __init__(self, llm: AsyncLLM, chunk_bytes: int) -> None:
        self._llm = llm
        self._chunk_bytes = chunk_bytes

    async def run(self, generation: Generation, writer: ResponseWriter[_Body], send: Send) -> _Body | None:
        """Returns the response's body, or None once it has been streamed. Cancelling this aborts the generation."""
        current_trace.get().note = ", the client left"  # every other ending overwrites this
        streams: list[RequestStream] = []
        try:
            await self._submit(generation, streams)
            if generation.params.output_kind is not RequestOutputKind.DELTA:
                return await _collect(writer, streams)
            await _EventStream(writer, send, self._chunk_bytes).run(streams, generation.params)
        finally:
            _close(streams)
        return None

    async def _submit(self, generation: Generation, streams: list[RequestStream]) -> None:
        """Adds each stream to `streams` at once, so that the caller can close it if a later prompt is refused."""
        charge, params = current_charge.get(), generation.params
        size = charge.body_size
        async for index, prompt in in_turns(enumerate(generation.prompts)):
            if params.n > 1:  # each answer copies the prompt, so the memory must be reserved before it is allocated
                await charge.reserve(size + most_copied_bytes(prompt, params.n, self._llm.max_model_len))
            stream = await self._llm.submit(
                prompt,
                params,
                f"{generation.id}-{index}",
                lora_request=generation.adapter,
                priority=generation.priority,
                tokenization_kwargs=generation.tokenization_kwargs,
            )
            streams.append(stream)
            stream.describe_logprobs_lazily()
            size += held_bytes(stream)
            charge.grow_to(size)
        charge.resize(size)


async def _collect(writer: ResponseWriter[_Body], streams: Sequence[RequestStream]) -> _Body:
    with current_charge.get().growing(partial(_held_bytes, streams)):
        async for index, stream in in_turns(enumerate(streams)):
            async for output in stream:
                writer.collect(index, output)
    await writer.finish()
    _note_usage(writer.usage)
    return writer.body()


class _EventStream:
    """Sends a generation's outputs as server-sent events."""

    def __init__(self, writer: ResponseWriter[object], send: Send, chunk_bytes: int) -> None:
        self._writer = writer
        self._send = send
        self._chunk_bytes = chunk_bytes
        self._is_mid_event = False

    async def run(self, streams: list[RequestStream], params: SamplingParams) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        try:
            with current_charge.get().growing(partial(_held_bytes, streams)):
                await self._forward_all(streams, params)
            await self._writer.finish()
        except Exception as error:
            _close(streams)  # free the engine first, since the client may be slow to read the last events
            last = self._writer.last_events(error)
        else:
            _note_usage(self._writer.usage)
            last = self._writer.last_events(None)
        body = b"\n\n" * self._is_mid_event + b"".join(event_pieces(last))
        await self._send({"type": "http.response.body", "body": body})

    async def _forward_all(self, streams: Sequence[RequestStream], params: SamplingParams) -> None:
        has_small_events = params.logprobs is None and params.n == 1
        forward = self._forward if has_small_events else partial(self._forward_in_chunks, anyio.Lock(fast_acquire=True))
        if len(streams) == 1:  # the usual case needs no task
            return await forward(0, streams[0])
        async with anyio.create_task_group() as group:
            for index, stream in enumerate(streams):
                group.start_soon(forward, index, stream)

    async def _forward(self, index: int, stream: RequestStream) -> None:
        async for output in stream:
            for start, data in self._writer.events(index, output):
                event = b"%b%b\n\n" % (start, _encode(data))
                await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _forward_in_chunks(self, writing: anyio.Lock, index: int, stream: RequestStream) -> None:
        """An event may span several chunks, so the lock keeps other prompts' events from landing inside it."""
        async for output in stream:
            async with writing:
                pieces = event_pieces(self._writer.events(index, output))
                async with aclosing(in_chunks(pieces, self._chunk_bytes)) as chunks:
                    async for chunk, more in chunks:
                        if chunk:
                            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
                        self._is_mid_event = more


def _close(streams: list[RequestStream]) -> None:
    while streams:
        streams.pop().close()


def _held_bytes(streams: Sequence[RequestStream]) -> int:
    return sum(map(held_bytes, streams))


def _note_usage(usage: UsageCounter) -> None:
    prompt, cached, _ = usage.prompt_tokens()
    current_trace.get().note = f", {prompt} prompt tokens ({cached} cached), {usage.generated} generated"
