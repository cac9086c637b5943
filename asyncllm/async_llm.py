"""The engine's Python interface. A program written for vLLM's `AsyncLLM` runs on it with new imports."""

import asyncio
import concurrent.futures
import contextlib
import importlib
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import anyio.to_thread
import torch
from prometheus_client import CollectorRegistry

from asyncllm.args import AsyncEngineArgs
from asyncllm.engine.core import EngineCore
from asyncllm.engine.pace import Pace
from asyncllm.engine.pooler import Pooler
from asyncllm.engine.prefetch import prefetch
from asyncllm.engine.race import grace_seconds
from asyncllm.engine.remote import RemoteKV
from asyncllm.engine.request import Request, RequestStream
from asyncllm.engine.startup import start_runner
from asyncllm.errors import EngineDeadError, StartupError, VLLMValidationError
from asyncllm.inputs import InputChecker, Prompt, PromptType, TokensPrompt
from asyncllm.lora.library import Library
from asyncllm.lora.request import Adapter, LoRARequest
from asyncllm.models.config import ModelConfig
from asyncllm.models.folder import find_folder
from asyncllm.outputs import CacheReset, PoolingOutput, PoolingRequestOutput, RequestOutput
from asyncllm.pooling import PoolingParams
from asyncllm.sampling_params import SamplingParams, check_integer, invalid
from asyncllm.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

MAX_PROMPT_COPIES = 2**24  # in tokens: each of a request's `n` answers keeps the prompt


class AsyncLLM:
    """Loads a model, which blocks, and then serves it on the event loop that first calls it."""

    def __init__(self, model: str, **engine_args: Any) -> None:
        """`engine_args` are the fields of `AsyncEngineArgs`."""
        args = AsyncEngineArgs(model, **engine_args)
        args.check()
        grace = grace_seconds()
        folder = find_folder(args.model, args.revision, weights=args.load_format != "dummy")
        config = ModelConfig.read(folder)
        self.generation_defaults = _checked_defaults(config) if args.generation_config == "auto" else {}
        tokenizer_folder = folder if args.tokenizer is None else find_folder(args.tokenizer, weights=False)
        self.tokenizer = Tokenizer.load(tokenizer_folder, args.chat_template)
        runner = start_runner(args, folder, config)

        self.max_model_len: int = runner.limits.context
        self.exact: bool = runner.ops.exact  # whether batching and caching leave every bit of an answer unchanged
        self.served_model_names = args.served_model_names
        self._hidden_size = config.hidden_size
        self._kv_capacity = runner.kv.num_blocks * runner.limits.block_size
        ends = {*config.eos_token_ids, self.tokenizer.eos_token_id}
        eos_token_ids = [i for i in ends if i is not None and 0 <= i < config.vocab_size]
        self._checker = InputChecker(
            self.tokenizer, config.vocab_size, self.max_model_len, args.max_logprobs, eos_token_ids
        )
        self._core = core = EngineCore(args, runner, eos_token_ids, Pace(config, runner.ops.device.type))
        try:
            for lora_request in args.lora_requests:
                self._library.add_at_start(lora_request)
        except VLLMValidationError as error:
            core.close()
            raise StartupError(str(error)) from error
        self._remote: RemoteKV | None = None
        if args.kv_stores:
            core.scheduler.remote = self._remote = RemoteKV(args, runner, core, grace)
            for tier in self._remote.tiers:
                core.metrics.watch(tier.stats)
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(core.metrics)
        self._tokenizing: dict[object, str] = {}  # the ids of requests that have not reached the core yet
        self._closing: asyncio.Task[None] | None = None
        self._freeing = threading.Lock()
        self._closed = False
        # anyio would import this on the loop, at the first long prompt, and take longer than a load from the store.
        with contextlib.suppress(ImportError):
            importlib.import_module("anyio._backends._asyncio")

    @classmethod
    def from_engine_args(
        cls,
        engine_args: AsyncEngineArgs,
        start_engine_loop: bool = True,
        usage_context: object = None,
        stat_loggers: object = None,
    ) -> Self:
        """The other arguments are vLLM's, and have no effect: read metrics from `registry`."""
        return cls(**vars(engine_args))

    # Requests

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_text: str | None = None,
        trace_headers: Mapping[str, str] | None = None,
        data_parallel_rank: int | None = None,
        session_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream a prompt's outputs; closing or cancelling this aborts it. The last three arguments have no effect."""
        if prompt_text is not None and isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
            prompt = prompt.copy()
            prompt["prompt"] = prompt_text
        add = partial(self.add_request, lora_request=lora_request, tokenization_kwargs=tokenization_kwargs)
        with contextlib.closing(await add(prompt, sampling_params, request_id, priority=priority)) as stream:
            async for output in stream:
                yield output

    async def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` for a conversation. Without params: the model's own sampling defaults, and no length limit."""

        async def prepare() -> Prompt:
            prompt = TokensPrompt(prompt_token_ids=await self.render_chat(messages, **template_options))
            if cache_salt is not None:
                prompt["cache_salt"] = cache_salt
            return await self._checker.prompt(prompt)

        if sampling_params is None:
            sampling_params = replace(SamplingParams(max_tokens=None), **self.generation_defaults)
        with contextlib.closing(
            await self._add(prepare, sampling_params, request_id, priority, lora_request)
        ) as stream:
            async for output in stream:
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields the prompt's embedding, once; or nothing, if it is aborted."""
        if not isinstance(pooling_params, PoolingParams | None):
            raise invalid("pooling_params", "a PoolingParams", pooling_params)
        pooler = Pooler(pooling_params or PoolingParams())
        if (pooler.params.dimensions or 0) > self._hidden_size:
            raise invalid("dimensions", f"at most the model's {self._hidden_size}", pooler.params.dimensions)
        prepare = partial(self._checker.prompt, prompt, tokenization_kwargs)
        stream = await self._add(prepare, _prefill_only(), request_id, priority, lora_request, pooler)
        with contextlib.closing(stream):
            done = await anext(stream)
        if done.outputs[0].finish_reason != "abort":
            vector, cached = PoolingOutput(torch.from_numpy(pooler.result())), done.num_cached_tokens or 0
            yield PoolingRequestOutput(done.request_id, vector, done.prompt_token_ids, cached, finished=True)

    async def add_request(
        self,
        prompt: PromptType,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> RequestStream:
        """Like `generate`, but bad input raises here, before the stream exists. Close a stream that you leave."""
        prepare = partial(self._checker.prompt, prompt, tokenization_kwargs)
        params = SamplingParams() if params is None else params
        return await self._add(prepare, params, request_id, priority, lora_request)

    async def render_chat(self, messages: Messages, **template_options: Any) -> list[int]:
        """The prompt that `chat` would run. It ends where the assistant's turn starts, unless the options differ."""
        options = {"add_generation_prompt": not template_options.get("continue_final_message")} | template_options
        return await self._checker.chat(messages, **options)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the streams of these requests, with the reason `abort`. Unknown ids are ignored."""
        self._core.attach()
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._tokenizing = {ticket: one for ticket, one in self._tokenizing.items() if one not in ids}
        for one in ids:
            self._core.abort_id(one)

    async def prefetch(self, prompt: PromptType, *, lora_request: LoRARequest | None = None, priority: int = 0) -> int:
        """Put the prompt's whole chunks in every store, computing only those that none has.

        Returns, once they are written, how many of them every store holds: fewer than all if a store has failed.
        """
        await self.check_health()
        self._core.attach()
        if (remote := self._remote) is None or not remote.writes:
            raise VLLMValidationError("prefetch needs a kv_store, and a kv_role that stores", parameter="kv_store")
        checked = await self._adapted(await self._checker.prompt(prompt), lora_request)

        async def prefill(length: int) -> None:
            async def prepare() -> Prompt:
                return Prompt(None, checked.token_ids[:length], checked.cache_salt)

            with contextlib.closing(
                await self._add(prepare, _prefill_only(), None, priority, checked.adapter)
            ) as stream:
                await anext(stream)

        count = await prefetch(remote, checked, prefill)
        await self.check_health()
        return count

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> CacheReset:
        """Empty the local cache. The result is false while requests run, unless they are to be preempted for it.

        `reset_connector` empties mem:// too. Other stores are shared and never emptied, so with one it is false.
        """
        await self.check_health()
        self._core.attach()
        remote = self._remote
        tiers = ["local", *(tier.name for tier in (remote.tiers if remote else ()))]
        cleared = ["local"] if await self._core.reset_prefix_cache(reset_running_requests) else []
        if cleared and reset_connector and remote and not self.errored:
            cleared += remote.clear_own_tiers()
        kept = tuple(name for name in tiers if name not in cleared)
        return CacheReset(not kept if reset_connector else bool(cleared), tuple(cleared), kept)

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    # Adapters

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter, off the loop; False if it is known already. Its first use does this too."""
        return (await self._find_adapter(lora_request))[1]

    async def remove_lora(self, lora_id: int) -> bool:
        """False if it is not known. Requests that already use it go on."""
        self._core.slots.unpin(lora_id)
        self._core.wake()
        return self._library.adapters.pop(lora_id, None) is not None

    async def list_loras(self) -> set[int]:
        return set(self._core.library.adapters if self._core.library else ())

    async def pin_lora(self, lora_id: int) -> bool:
        """From its next use until it is removed, it keeps its slot. False if it is not known."""
        if adapter := self._library.adapters.get(lora_id):
            self._core.slots.pin(adapter)
            self._core.wake()
        return adapter is not None

    @property
    def loras(self) -> dict[str, LoRARequest]:
        """The known adapters by name, ready to be passed as `lora_request`."""
        return {one.lora_name: one for one in self._library.adapters.values()} if self._core.library else {}

    @property
    def _library(self) -> Library:
        if self._core.library is None:
            raise VLLMValidationError("adapters need enable_lora: pass --enable-lora", parameter="lora_request")
        return self._core.library

    async def _find_adapter(self, lora_request: LoRARequest) -> tuple[Adapter, bool]:
        await self.check_health()
        self._core.attach()
        adapter, is_new = await self._library.add(lora_request)
        if is_new and self._core.slots.unpin(adapter.lora_int_id):  # the pin moves to the new weights
            await self.pin_lora(adapter.lora_int_id)
        return adapter, is_new

    async def _adapted(self, prompt: Prompt, lora_request: LoRARequest | None) -> Prompt:
        if lora_request is None:
            return prompt
        return prompt._replace(adapter=(await self._find_adapter(lora_request))[0])

    # Health and life cycle

    async def check_health(self) -> None:
        if self.errored:
            raise self.dead_error

    @property
    def errored(self) -> bool:
        return self._core.error is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def dead_error(self) -> EngineDeadError:
        return self._core.dead_error()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self, timeout: float | None = None) -> None:
        """End open streams with an error, flush to the store for up to `timeout` seconds, and free the model."""
        if self._closed:
            return
        self._core.attach()
        if self._closing is None or self._closing.done():
            self._core.stop(EngineDeadError("the engine was shut down"))
            self._closing = asyncio.create_task(self._close(timeout), name="asyncllm-close")
        await asyncio.shield(self._closing)

    def shutdown(self, timeout: float | None = None) -> None:
        """`aclose` as a blocking call. It works on the loop, on another thread, and after the loop has closed."""
        loop = self._core.loop
        if not self._closed and loop is not None and not loop.is_closed():
            if not loop.is_running() and _running_loop() is None:
                loop.run_until_complete(self.aclose(timeout))
            elif loop.is_running() and loop is not _running_loop():
                closing = asyncio.run_coroutine_threadsafe(self.aclose(timeout), loop)
                while not closing.done() and loop.is_running():  # a loop that ends meanwhile leaves the rest to us
                    concurrent.futures.wait([closing], timeout=0.1)
        if not self._closed and (self._closing is None or self._closing.done()):
            self._core.stop(EngineDeadError("the engine was shut down"))
            if self._remote is not None:
                self._remote.close(timeout)
            self._free_model()

    async def _close(self, timeout: float | None) -> None:
        if self._remote is not None:
            await self._remote.aclose(timeout)
        await anyio.to_thread.run_sync(self._free_model)

    def _free_model(self) -> None:
        with self._freeing:
            if not self._closed:
                self._core.close()
                self._remote, self._closed = None, True

    async def _add(
        self,
        prepare: Callable[[], Awaitable[Prompt]],
        params: SamplingParams,
        request_id: str | None,
        priority: int,
        lora_request: LoRARequest | None,
        pooler: Pooler | None = None,
    ) -> RequestStream:
        arrived_at = time.monotonic()
        await self.check_health()
        self._core.attach()
        if request_id is None:
            request_id = uuid.uuid4().hex
        elif not isinstance(request_id, str):
            raise invalid("request_id", "a string", request_id)
        priority = check_integer("priority", priority, -(2**63), 2**63 - 1)
        ticket = object()
        self._tokenizing[ticket] = request_id
        try:
            prompt = await self._adapted(await prepare(), lora_request)
        finally:
            aborted = self._tokenizing.pop(ticket, None) is None
        await self.check_health()
        params = self._fit_pool(self._checker.params(params, len(prompt.token_ids)), len(prompt.token_ids))
        request = Request(request_id, prompt, params, self.tokenizer, arrived_at, pooler)
        self._core.add(request, priority)
        if aborted:
            self._core.abort(request)
        return RequestStream(request, self._core.abort)

    def _fit_pool(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """Cut `max_tokens` to the KV pool, as it was cut to the context, so that every request can end."""
        if params.n * prompt_length > MAX_PROMPT_COPIES:
            raise invalid(
                "n", f"at most {MAX_PROMPT_COPIES // prompt_length} for {prompt_length} prompt tokens", params.n
            )
        room = self._kv_capacity - prompt_length + 1  # the last token needs no KV
        if room < max(params.min_tokens, 1):
            name, extra = ("prompt", "") if room < 1 else ("min_tokens", f" and min_tokens is {params.min_tokens}")
            raise VLLMValidationError(
                f"prompt has {prompt_length} tokens{extra}, but the whole KV cache holds {self._kv_capacity}: "
                "send fewer, or raise kv_cache_memory_bytes",
                parameter=name,
            )
        return replace(params, max_tokens=room) if room < (params.max_tokens or 0) else params


AsyncLLMEngine = AsyncLLM


def _checked_defaults(config: ModelConfig) -> dict[str, Any]:
    """Checked at start, or every request would be refused for a field that its caller never sent."""
    try:
        SamplingParams(**config.generation_defaults)
    except VLLMValidationError as error:
        raise StartupError(f"generation_config.json: {error}. Pass --generation-config vllm to ignore it") from error
    return dict(config.generation_defaults)


def _prefill_only() -> SamplingParams:
    return SamplingParams(max_tokens=1, temperature=0, detokenize=False)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
