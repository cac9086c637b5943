"""The engine's Python interface. A program written for vLLM's `AsyncLLM` runs on it with new imports."""

import contextlib
import importlib
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.planner import ChatPlanner
from asyncllm.chat.python_api import MessageParser, read_chat_options
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.parser_names import check_parsers
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.build import build_engine
from asyncllm.engine.offload.prefetch import Prefetched, prefetch
from asyncllm.engine.requests.input_checker import check_salt
from asyncllm.engine.requests.request import RequestStream
from asyncllm.engine.scheduling.pooler import Pooler
from asyncllm.engine.tuning import Tuning
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import EngineDeadError, VLLMValidationError
from asyncllm.types.inputs import Prompt, PromptType
from asyncllm.types.lora_request import Adapter, LoRARequest
from asyncllm.types.outputs import CacheReset, PoolingOutput, PoolingRequestOutput, RequestOutput
from asyncllm.types.pooling_params import PoolingParams
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams, check_integer, invalid

Messages = Sequence[Any]  # dicts, dataclasses or pydantic models


class _Prepared(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    pooler: Pooler | None = None


class AsyncLLM:
    """Loads a model, which blocks, and then serves it on the event loop that first calls it."""

    def __init__(self, model: str, **engine_args: Any) -> None:
        """`engine_args` are `AsyncEngineArgs`' fields, and for `chat`, `tool_call_parser` and `reasoning_parser`."""
        parsers = engine_args.pop("tool_call_parser", None), engine_args.pop("reasoning_parser", None)
        check_parsers(*parsers)
        tuning = engine_args.pop("_tuning", Tuning())  # tests shorten timeouts and queues through it
        args = AsyncEngineArgs(model, **engine_args)
        args.check()
        self._engine = engine = build_engine(args, tuning)
        self._core, self._loop, encoder = engine.core, engine.core.loop, engine.checker.encoder
        self._chats = ChatPlanner(ChatEncoder(encoder, ChatFormat(encoder.tokenizer, *parsers)))
        self._preparing: dict[object, str] = {}  # the ids of requests that have not reached the core yet
        self._erasure_watchers: dict[object, set[str]] = {}

        self.tokenizer = encoder.tokenizer
        self.max_model_len: int = encoder.max_model_len
        self.exact: bool = engine.exact  # whether batching and caching leave every bit of an answer unchanged
        self.served_model_names = args.served_model_names
        self.generation_defaults = engine.generation_defaults
        self.registry = engine.metrics
        self.tasks = engine.tasks
        self.labels = engine.config.classifier.labels if engine.config.classifier else ()
        # anyio would import this on the event loop at the first long prompt, which takes longer than a cache hit.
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
        add = partial(self.submit, lora_request=lora_request, tokenization_kwargs=tokenization_kwargs)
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
        """`generate` for a conversation, whose answers are also parsed into a `message`.

        By default it uses the model's sampling defaults and has no length limit.
        """
        self.tasks.require("generate")
        params = self.default_sampling_params(max_tokens=None) if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", params)
        chat, parser = read_chat_options(messages, cache_salt, template_options), None

        async def prepare() -> _Prepared:
            nonlocal parser
            plan = await self._chats.plan(chat, params)
            parser = MessageParser(plan.answer_format, params.output_kind is RequestOutputKind.DELTA)
            return _Prepared(await self._engine.checker.prompt(plan.prompt), plan.params)

        with contextlib.closing(await self._add(prepare, request_id, priority, lora_request)) as stream:
            assert parser
            async for output in stream:
                parser.parse(output)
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
        """Yields the prompt's embedding, or a classifier's scores, once; or nothing, if it is aborted."""
        params = self._engine.pooling.complete(pooling_params)
        tokenize = partial(self._engine.pooling.prompt, prompt, params, tokenization_kwargs)
        if output := await self._pool(tokenize, params, request_id, priority, lora_request):
            yield output

    async def score(
        self,
        query: str,
        document: str,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """`encode` for a cross-encoder's pair of texts."""
        self.tasks.require("score")
        params = self._engine.pooling.complete(pooling_params)
        tokenize = partial(self._engine.pooling.pair, query, document, params, cache_salt, tokenization_kwargs)
        if output := await self._pool(tokenize, params, request_id, priority, lora_request):
            yield output

    async def submit(
        self,
        prompt: PromptType,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> RequestStream:
        """Like `generate`, but bad input raises here. If you stop reading the stream early, close it."""
        self.tasks.require("generate")

        async def prepare() -> _Prepared:
            checked = await self._engine.checker.prompt(prompt, tokenization_kwargs)
            return _Prepared(checked, SamplingParams() if params is None else params)

        return await self._add(prepare, request_id, priority, lora_request)

    async def render_chat(self, messages: Messages, **template_options: Any) -> list[int]:
        """The prompt that `chat` would run. It ends where the assistant's turn starts, unless the options differ."""
        return await self._chats.render(read_chat_options(messages, None, template_options))

    def default_sampling_params(self, **fallbacks: Any) -> SamplingParams:
        """The model's own defaults, and `fallbacks` where it has none."""
        return SamplingParams(**fallbacks | self.generation_defaults)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the streams of these requests, with the reason `abort`. Unknown ids are ignored."""
        self._loop.attach()
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        self._preparing = {ticket: one for ticket, one in self._preparing.items() if one not in ids}
        for one in ids:
            for request in self._core.tracker.with_id(one):
                self._core.abort(request)

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    # Caches

    async def prefetch(self, prompt: PromptType, *, lora_request: LoRARequest | None = None, priority: int = 0) -> int:
        """Put the prompt's KV in every store, computing only what none has.

        Returns, once it is written, how many whole chunks every store holds: fewer than all if a store has failed.
        For a hybrid model it also stores the snapshot near the prompt's end, and returns 0 if a store lacks that.
        """
        return (await self._prefetch(prompt, lora_request, priority)).chunks

    async def _prefetch(
        self, prompt: PromptType, lora_request: LoRARequest | None = None, priority: int = 0
    ) -> Prefetched:
        """`cache warm` calls this too, since it reports on the tails as well."""
        await self.check_health()
        self._loop.attach()
        if (offload := self._engine.offload) is None or not offload.writes:
            raise VLLMValidationError("prefetch needs a kv_store, and a kv_role that stores", parameter="kv_store")

        async def prefill(length: int, recompute: bool) -> None:
            async def prepare() -> _Prepared:
                prefix = Prompt(None, checked.token_ids[:length], checked.cache_salt)
                return _Prepared(prefix, _without_answer(skip_reading_prefix_cache=recompute))

            if checked.cache_salt not in erased:
                stream = await self._add(prepare, None, priority, checked.adapter)
                with contextlib.closing(stream):
                    await anext(stream)

        with self._watch_erasures() as erased:
            checked = await self._with_adapter(await self._engine.checker.prompt(prompt), lora_request)
            result = await prefetch(offload, checked, prefill)
        await self.check_health()
        return result

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False, *, cache_salt: str | None = None
    ) -> CacheReset:
        """Empty the local cache. The result is false while requests run, unless they are to be preempted for it.

        `reset_connector` also empties mem://. Other stores are never emptied, so if there is one, the result is false.

        With `cache_salt`, erase only that salt's KV, but everywhere: from the local cache, the write queues and every
        store that can delete. Requests go on, and the other two arguments have no effect.
        """
        check_salt(cache_salt)
        await self.check_health()
        self._loop.attach()
        offload = self._engine.offload
        if cache_salt is not None:
            for erased in self._erasure_watchers.values():
                erased.add(cache_salt)
            self._core.erase(cache_salt)
            cleared = ["local", *(await offload.erase(cache_salt) if offload else ())]
        else:
            cleared = ["local"] if await self._core.reset_prefix_cache(reset_running_requests) else []
            if cleared and reset_connector and offload and not self.errored:
                cleared += self._loop.change(offload.clear_own_tiers)
        tiers = ["local", *(tier.name for tier in (offload.tiers if offload else ()))]
        kept = tuple(name for name in tiers if name not in cleared)
        means_stores = reset_connector or cache_salt is not None
        return CacheReset(not kept if means_stores else bool(cleared), tuple(cleared), kept)

    # Adapters

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter, on a thread. False if it is known already. Its first use does this too."""
        return (await self._find_adapter(lora_request))[1]

    async def remove_lora(self, lora_id: int) -> bool:
        """Forget an adapter. False if it is not known. Requests that already use it go on."""
        self._core.tracker.slots.unpin(lora_id)
        self._loop.wake()
        return self._adapters.adapters.pop(lora_id, None) is not None

    async def list_loras(self) -> set[int]:
        return set(self._adapters.adapters if self._engine.adapters else ())

    async def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter in its slot from its next use until it is removed. False if it is not known."""
        if adapter := self._adapters.adapters.get(lora_id):
            self._core.tracker.slots.pin(adapter)
            self._loop.wake()
        return adapter is not None

    @property
    def loras(self) -> dict[str, LoRARequest]:
        """The known adapters by name, ready to be passed as `lora_request`."""
        return {one.lora_name: one for one in self._adapters.adapters.values()} if self._engine.adapters else {}

    # Health and shutdown

    async def check_health(self) -> None:
        if self.errored:
            raise self.dead_error

    @property
    def errored(self) -> bool:
        return self._loop.error is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_stopped(self) -> bool:
        return self.errored

    @property
    def dead_error(self) -> EngineDeadError:
        return self._loop.dead_error()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self, timeout: float | None = None) -> None:
        """End open streams with an error, flush to the store for up to `timeout` seconds, and free the model."""
        await self._engine.shutdown.aclose(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        """`aclose` as a blocking call. It works on the loop, on another thread, and after the loop has closed."""
        self._engine.shutdown.close(timeout)

    @property
    def _adapters(self) -> AdapterRegistry:
        if self._engine.adapters is None:
            raise VLLMValidationError("adapters need enable_lora: pass --enable-lora", parameter="lora_request")
        return self._engine.adapters

    @contextlib.contextmanager
    def _watch_erasures(self) -> Iterator[set[str]]:
        """The salts that are erased meanwhile. Work that the core does not know of yet must not bring them back."""
        ticket, erased = object(), set[str]()
        self._erasure_watchers[ticket] = erased
        try:
            yield erased
        finally:
            del self._erasure_watchers[ticket]

    async def _find_adapter(self, lora_request: LoRARequest) -> tuple[Adapter, bool]:
        await self.check_health()
        self._loop.attach()
        adapter, is_new = await self._adapters.add(lora_request)
        if is_new and self._core.tracker.slots.unpin(adapter.lora_int_id):  # its id was pinned with other weights
            await self.pin_lora(adapter.lora_int_id)
        return adapter, is_new

    async def _with_adapter(self, prompt: Prompt, lora_request: LoRARequest | None) -> Prompt:
        if lora_request is None:
            return prompt
        return prompt._replace(adapter=(await self._find_adapter(lora_request))[0])

    async def _pool(
        self,
        tokenize: Callable[[], Awaitable[Prompt]],
        params: PoolingParams,
        request_id: str | None,
        priority: int,
        lora_request: LoRARequest | None,
    ) -> PoolingRequestOutput | None:
        pooling, pooler = self._engine.pooling, None
        caching = {name: getattr(params, name) for name in ("skip_reading_prefix_cache", "skip_writing_prefix_cache")}

        async def prepare() -> _Prepared:
            nonlocal pooler
            pooler = pooling.pooler(params, prompt := await tokenize())
            return _Prepared(prompt, _without_answer(**caching), pooler)

        with contextlib.closing(await self._add(prepare, request_id, priority, lora_request)) as stream:
            done = await anext(stream)
        if pooler is None or done.outputs[0].finish_reason == "abort":
            return None
        output = PoolingOutput(torch.from_numpy(pooling.result(params, pooler)))
        return PoolingRequestOutput(done.request_id, output, done.prompt_token_ids, done.num_cached_tokens or 0, True)

    async def _add(
        self,
        prepare: Callable[[], Awaitable[_Prepared]],
        request_id: str | None,
        priority: int,
        lora_request: LoRARequest | None,
    ) -> RequestStream:
        arrived_at = time.monotonic()
        await self.check_health()
        self._loop.attach()
        if request_id is None:
            request_id = uuid.uuid4().hex
        elif not isinstance(request_id, str):
            raise invalid("request_id", "a string", request_id)
        priority = check_integer("priority", priority, -(2**63), 2**63 - 1)
        ticket = object()  # `abort` removes this entry if it is called while the prompt is being tokenized
        self._preparing[ticket] = request_id
        try:
            with self._watch_erasures() as erased:
                prompt, params, pooler = await prepare()
                prompt = await self._with_adapter(prompt, lora_request)
                params = self._engine.checker.params(params, len(prompt.token_ids))
                new_guide = await self._engine.guides.prepare(params)
            if prompt.cache_salt in erased:
                params = replace(params, skip_writing_prefix_cache=True)
        finally:
            aborted = self._preparing.pop(ticket, None) is None
        await self.check_health()
        request = self._engine.requests.make(request_id, prompt, params, priority, arrived_at, pooler, new_guide)
        self._core.add(request)
        if aborted:
            self._core.abort(request)
        return RequestStream(request, self._core.abort)


AsyncLLMEngine = AsyncLLM


def _without_answer(**caching: Any) -> SamplingParams:
    """For a request that only computes its prompt."""
    return SamplingParams(max_tokens=1, temperature=0, detokenize=False, **caching)
