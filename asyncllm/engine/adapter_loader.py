"""Brings an adapter's weights from the registry into one of the executor's slots."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from asyncllm.engine.loop import EngineLoop
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.lora.targets import AdapterWeights
from asyncllm.types.lora_request import Adapter
from asyncllm.worker.executor import Executor

# Called on the event loop with the slot, and with the error if the weights could not be read.
OnLoaded = Callable[[int, BaseException | None], None]


class AdapterLoader:
    def __init__(self, registry: AdapterRegistry, executor: Executor, loop: EngineLoop) -> None:
        self._registry, self._executor, self._loop = registry, executor, loop

    def load(self, slot: int, adapter: Adapter, on_loaded: OnLoaded) -> None:
        reading = self._registry.weights(adapter)
        reading.add_done_callback(lambda read: self._loop.post(partial(self._fill, slot, read, on_loaded)))

    def _fill(self, slot: int, read: Future[AdapterWeights], on_loaded: OnLoaded) -> None:
        if (error := read.exception()) is None:
            self._executor.load_adapter(slot, read.result())
        on_loaded(slot, error)
