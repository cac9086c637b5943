"""Keeps the registered LoRA adapters.

Each costs only a path and a digest, so any number can be registered. The weights of the most recently used few stay in
host memory, and the others are read from their folders again when they are needed.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import anyio.to_thread

from asyncllm.lora.peft import find_adapter, read_adapter
from asyncllm.lora.targets import AdapterWeights, Targets
from asyncllm.types.errors import EngineDeadError, VLLMValidationError
from asyncllm.types.lora_request import Adapter, LoRARequest
from asyncllm.types.sampling_params import invalid


class AdapterRegistry:
    def __init__(self, targets: Targets, capacity: int, model_names: Collection[str]) -> None:
        """`capacity` is how many adapters' weights are cached. No adapter may take one of `model_names`."""
        self.adapters: dict[int, Adapter] = {}
        self._issuer = object()  # tells this registry's adapters from those of another engine
        self._targets = targets
        self._capacity = capacity
        self._model_names = model_names
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        # A single thread does all the reading and owns the cache. So the cache needs no lock, and reading never holds
        # more than one adapter beyond its capacity.
        self._reader = ThreadPoolExecutor(1, "asyncllm-lora")
        self._cache: OrderedDict[bytes, AdapterWeights] = OrderedDict()

    def add_at_start(self, request: LoRARequest) -> None:
        """Register an adapter while the engine starts. Unlike `add`, this blocks until the files are read."""
        self.adapters[request.lora_int_id] = self._reader.submit(self._register, request, self._find(request)).result()

    async def add(self, request: LoRARequest) -> tuple[Adapter, bool]:
        """The adapter that `request` names, and whether this call has read and registered it."""
        if not isinstance(request, LoRARequest):
            raise invalid("lora_request", "a LoRARequest", request)
        if isinstance(request, Adapter) and request.issuer is self._issuer and not request.load_inplace:
            return request, False
        async with self._locks.setdefault(request.lora_int_id, asyncio.Lock()):
            if (known := self.adapters.get(request.lora_int_id)) and not request.load_inplace:
                if known.lora_path != request.lora_path:
                    raise VLLMValidationError(
                        f"lora_int_id {known.lora_int_id} belongs to {known.lora_name!r} at {known.lora_path!r}: "
                        "use another id, or set load_inplace",
                        parameter="lora_request",
                    )
                return known, False
            folder = await anyio.to_thread.run_sync(self._find, request, abandon_on_cancel=True)
            try:
                reading = self._reader.submit(self._register, request, folder)
            except RuntimeError:
                raise EngineDeadError("the engine was shut down") from None
            self.adapters[request.lora_int_id] = adapter = await asyncio.wrap_future(reading)
            return adapter, True

    def weights(self, adapter: Adapter) -> Future[AdapterWeights]:
        """The future fails if the weights have left the cache and their files have since changed or gone."""
        return self._reader.submit(self._cached_or_reread, adapter)

    def close(self) -> None:
        self._capacity = 0  # makes the reads that are still queued fail at once
        self._reader.shutdown()
        self._cache.clear()

    def _find(self, request: LoRARequest) -> Path:
        if request.lora_name in self._model_names:
            raise invalid("lora_name", "another name than the model's own", request.lora_name)
        with _as_validation_error(request):
            return find_adapter(request.lora_path)

    def _register(self, request: LoRARequest, folder: Path) -> Adapter:
        with _as_validation_error(request):
            digest = self._read(folder, check_base=True)
        fields = request.lora_name, request.lora_int_id, request.lora_path, request.base_model_name
        return Adapter(*fields, folder=folder, digest=digest, issuer=self._issuer)

    def _cached_or_reread(self, adapter: Adapter) -> AdapterWeights:
        with _as_validation_error(adapter):
            if adapter.digest not in self._cache and self._read(adapter.folder, check_base=False) != adapter.digest:
                raise ValueError("its files have changed since it was added; add it again with load_inplace")
        self._cache.move_to_end(adapter.digest)
        return self._cache[adapter.digest]

    def _read(self, folder: Path, check_base: bool) -> bytes:
        """Read an adapter into the cache, and return its digest."""
        if not (capacity := self._capacity):
            raise EngineDeadError("the engine was shut down")
        weights, digest = read_adapter(folder, self._targets, check_base=check_base)
        self._cache[digest] = weights
        self._cache.move_to_end(digest)
        while len(self._cache) > capacity:
            self._cache.popitem(last=False)
        return digest


@contextmanager
def _as_validation_error(request: LoRARequest) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        if isinstance(error, EngineDeadError):
            raise
        message = f"can't load adapter {request.lora_name!r}: {error}"
        raise VLLMValidationError(message, parameter="lora_path") from error
