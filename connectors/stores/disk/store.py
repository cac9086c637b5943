"""The `ObjectStore` of a folder."""

import asyncio
import logging
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from asyncllm.connectors import chunk
from asyncllm.connectors.catalog import Entry, erase_tenants
from asyncllm.connectors.label_record import LabelRecord
from asyncllm.connectors.objects import ObjectStore, described
from asyncllm.connectors.sizes import format_size
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores.disk.access import check_access
from asyncllm.connectors.stores.disk.catalog import FolderCatalog
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.ledger import peek
from asyncllm.connectors.stores.disk.names import CAP, LEDGER, chunk_name
from asyncllm.connectors.stores.disk.reader import FolderReader
from asyncllm.connectors.stores.disk.threads import FolderThreads, Job
from asyncllm.connectors.stores.disk.writer import DEFAULT_CAP, FolderWriter

logger = logging.getLogger(__name__)

# A sweep reads every label. The pause after it grows with their number, so that sweeping takes about 1% of a core.
SWEEP_PAUSE_SECONDS = 5.0
SWEEP_PAUSE_SECONDS_PER_OBJECT = 0.004
# Where nothing expires, a sweep only finds labels that have lost their object. It waits until we have made this many
# labels, and as many as the folder had objects.
SWEEP_AFTER_LABELS = 1000


class DiskStore(ObjectStore):
    """`max_bytes` becomes the folder's cap, for the objects of every model.

    With None, the folder keeps the cap that it has, or gets `default_cap` if it has none. What this store writes
    expires `ttl` seconds later, for every process. `timeout` bounds the wait for another writer's lock.
    """

    can_erase = True

    def __init__(
        self,
        path: Path,
        max_bytes: int | None,
        spec: ChunkSpec,
        *,
        ttl: int | None = None,
        timeout: float = 5,
        default_cap: int = DEFAULT_CAP,
    ) -> None:
        self._path, self._spec, self._identity, self._ttl = path, spec, chunk.identity(spec), ttl
        self._reader = FolderReader(path, self._identity, ttl)
        self._writer = FolderWriter(path, max_bytes, timeout, default_cap)
        self._catalog = FolderCatalog(path, timeout=timeout)
        self._reads = FolderThreads(path, 4, "asyncllm-disk-read")
        self._writes = FolderThreads(path, 1, "asyncllm-disk-write")
        self._sweep: asyncio.Task[None] | None = None
        self._sweeps_again_at, self._sweeps_at_labels = 0.0, SWEEP_AFTER_LABELS

    async def connect(self) -> str:
        return await self._reads.run(self._describe)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._find(keys, touch=False)

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._find(keys, touch=True)

    async def get(self, key: bytes, into: memoryview) -> bool:
        wanted, into = described(key, self._spec), into.cast("B")
        return await self._reads.run(lambda job: self._reader.read(wanted, into, job.if_wanted))

    async def put(self, key: bytes, value: memoryview) -> None:
        name = chunk_name(self._identity, key)
        label = LabelRecord.of(described(key, self._spec), value.nbytes, time.time(), self._ttl)
        await self._writes.run(lambda job: self._writer.write(name, value, label, job.abandoned))

    async def used_bytes(self) -> int | None:
        """An engine calls this even while it is idle, so this is also what starts a sweep."""
        used, may_expire = await self._reads.run(lambda _: (self._used(), FolderLabels(self._path).may_expire()))
        is_due = time.monotonic() >= self._sweeps_again_at and (self._sweep is None or self._sweep.done())
        if is_due and (may_expire or self._labels_made >= self._sweeps_at_labels):
            self._sweep = asyncio.create_task(self._delete_expired(), name="asyncllm-disk-sweep")
        return used

    async def erase(self, tenants: Collection[str]) -> int:
        # This runs on the thread that writes, so a put that was cancelled but is still under way ends first.
        exists = await self._writes.run(lambda _: self._path.exists())
        return await erase_tenants(self._catalog, tenants) if exists else 0

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        self._reads.close()
        self._writes.close()
        await self._catalog.aclose()
        if self._sweep and self._sweep.cancel():
            await asyncio.wait([self._sweep])

    @property
    def _labels_made(self) -> int:
        return self._writer.writes + self._reader.labels_added

    async def _find(self, keys: Sequence[bytes], *, touch: bool) -> list[bool]:
        wanted = [described(key, self._spec) for key in keys]
        return await self._reads.run(lambda _: self._reader.find(wanted, touch=touch))

    def _describe(self, _: Job) -> str:
        remarks = check_access(self._path)
        used = peek(self._path / LEDGER) or 0
        cap = self._writer.cap_for(peek(self._path / CAP), used)
        ttl = [f"ttl {self._ttl} s"] if self._ttl else []
        if not self._path.exists():
            return ", ".join([f"a new folder, capped at {format_size(cap)}", *ttl])
        return ", ".join([f"a folder, {format_size(used)} of {format_size(cap)} used", *ttl, *remarks])

    def _used(self) -> int | None:
        if (total := peek(self._path / LEDGER)) is not None or not self._path.exists():
            return total or 0
        with os.scandir(self._path) as entries:
            return None if next(entries, None) else 0

    async def _delete_expired(self) -> None:
        now, seen = time.time(), 0

        def has_expired(entry: Entry) -> bool:
            nonlocal seen
            seen += 1
            return entry.record is not None and entry.record.has_expired(now)

        try:
            async for _ in self._catalog.delete(has_expired):
                pass
        except StoreError as error:  # as in a read-only folder, which `connect` has reported
            logger.debug("Could not delete expired objects: %r", str(error))
        self._sweeps_again_at = time.monotonic() + max(SWEEP_PAUSE_SECONDS, seen * SWEEP_PAUSE_SECONDS_PER_OBJECT)
        self._sweeps_at_labels = self._labels_made + max(SWEEP_AFTER_LABELS, seen)
