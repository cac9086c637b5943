"""An engine's start, health and end."""

import asyncio
import concurrent.futures
import contextlib
import importlib
import threading
from typing import Any, Self

import anyio.to_thread
from prometheus_client import CollectorRegistry

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.checkpoints.folder import find_folder
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.core import EngineCore
from asyncllm.engine.interrupts import running_loop
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.engine.offload.race import grace_seconds
from asyncllm.engine.requests.input_checker import InputChecker
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.models.config import ModelConfig
from asyncllm.structured.guides import Guides
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import EngineDeadError, StartupError, VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.startup import start_runner


class LifeCycle:
    """Owns all that an engine starts."""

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
        self._config = config
        kv_capacity = runner.kv.num_blocks * runner.limits.block_size
        ends = {*config.eos_token_ids, self.tokenizer.eos_token_id}
        eos_token_ids = [i for i in ends if i is not None and 0 <= i < config.vocab_size]
        encoder = PromptEncoder(self.tokenizer, self.max_model_len)
        self._chats = ChatEncoder(encoder, ChatFormat(self.tokenizer))
        self._checker = InputChecker(encoder, config.vocab_size, args.max_logprobs, eos_token_ids, kv_capacity)
        pace = StepCostModel(config, runner.ops.device.type, quantized=bool(runner.ops.quantization))
        self._core = core = EngineCore(args, runner, eos_token_ids, pace)
        self._guides = Guides(self.tokenizer, config.vocab_size, eos_token_ids, core.wake_from_thread)
        try:
            for lora_request in args.lora_requests:
                self._library.add_at_start(lora_request)
        except VLLMValidationError as error:
            core.close()
            raise StartupError(str(error)) from error
        self._remote: KVOffload | None = None
        if args.kv_stores:
            core.scheduler.remote = self._remote = KVOffload(args, runner, core, grace)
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
        if self._core.is_forked:
            raise self.dead_error
        loop = self._core.loop
        if not self._closed and loop is not None and not loop.is_closed():
            if not loop.is_running() and running_loop() is None:
                loop.run_until_complete(self.aclose(timeout))
            elif loop.is_running() and loop is not running_loop():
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
                self._guides.close()
                self._core.close()
                self._remote, self._closed = None, True

    @property
    def _library(self) -> AdapterRegistry:
        if self._core.library is None:
            raise VLLMValidationError("adapters need enable_lora: pass --enable-lora", parameter="lora_request")
        return self._core.library


def _checked_defaults(config: ModelConfig) -> dict[str, Any]:
    """Checked at start, or every request would be refused for a field that its caller never sent."""
    try:
        SamplingParams(**config.generation_defaults)
    except VLLMValidationError as error:
        raise StartupError(f"generation_config.json: {error}. Pass --generation-config vllm to ignore it") from error
    return dict(config.generation_defaults)
