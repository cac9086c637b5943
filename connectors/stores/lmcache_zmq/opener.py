"""The opener of lmcache:// stores. It carries what `connect` has set up from one store to the next.

Staging memory and registrations take too long to make during an engine's first request. A store on which `connect` was
never called, or whose opener is gone, has nobody to close it later, and so frees everything itself.
"""

import asyncio
import threading
import weakref
from collections.abc import Iterable

from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.lmcache_zmq.client import ZmqClient, ZmqLimits
from asyncllm.connectors.stores.lmcache_zmq.registration import Registration
from asyncllm.connectors.stores.lmcache_zmq.store import LmcacheZmqStore

_CLOSING = ZmqLimits(close_seconds=0.8)
_CLOSE_SECONDS = 1.0


class LmcacheZmqOpener:
    """A `ClosableOpener`. A registration is lent to one store at a time, so stores on other threads share nothing."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._lock = threading.Lock()
        self._kept: dict[ChunkSpec, Registration] = {}
        self._closed = False

    def __call__(self, spec: ChunkSpec, /) -> LmcacheZmqStore:
        opener = weakref.ref(self)

        def keep_for_next_store(registration: Registration) -> bool:
            return (alive := opener()) is not None and alive._keep(spec, registration)

        with self._lock:
            kept = self._kept.pop(spec, None)
        return LmcacheZmqStore(self._host, self._port, spec, registration=kept, keep_for_next_store=keep_for_next_store)

    def close(self) -> None:
        with self._lock:
            self._closed, kept, self._kept = True, self._kept.values(), {}
        if not kept:
            return
        # The caller's thread may be running a loop, and then can't run another.
        thread = threading.Thread(target=lambda: asyncio.run(self._end(kept)), name="asyncllm-lmcache", daemon=True)
        thread.start()
        thread.join(_CLOSE_SECONDS)

    def _keep(self, spec: ChunkSpec, registration: Registration) -> bool:
        with self._lock:
            is_wanted = registration.was_connected and not self._closed
            return is_wanted and self._kept.setdefault(spec, registration) is registration

    async def _end(self, registrations: Iterable[Registration]) -> None:
        await asyncio.gather(*(ZmqClient(self._host, self._port, each, _CLOSING).aclose() for each in registrations))
