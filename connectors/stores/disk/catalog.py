"""A folder's `Catalog`. It works in batches, so that an engine which writes there never waits long for the lock."""

import asyncio
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from asyncllm.connectors.catalog import Entry
from asyncllm.connectors.stores.disk.access import check_access
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.ledger import LOCK_POLL_SECONDS
from asyncllm.connectors.stores.disk.names import PARTIAL, Listing, list_folder
from asyncllm.connectors.stores.disk.threads import FolderThreads, Job
from asyncllm.connectors.stores.disk.writer import FolderWriter

_BATCH = 256


class FolderCatalog:
    def __init__(self, path: Path, *, timeout: float = 5) -> None:
        """`timeout` bounds the wait for a writer's lock."""
        self._path, self._labels, self._writer = path, FolderLabels(path), FolderWriter(path, None, timeout)
        self._threads = FolderThreads(path, 1, "asyncllm-disk-catalog")

    async def entries(self) -> AsyncIterator[Entry]:
        listing = await self._threads.run(self._list)
        for batch in _batches([*listing.objects, PARTIAL]):
            for entry in await self._threads.run(partial(self._read_batch, batch)):
                yield entry

    async def delete(self, is_doomed: Callable[[Entry], bool]) -> AsyncIterator[Entry]:
        """Labels that have lost their object go too, and so does what a dead writer left half-written."""
        listing = await self._threads.run(self._list)
        for batch in _batches([PARTIAL, *listing.objects, *listing.orphans]):
            deleted = await self._threads.run(partial(self._delete_batch, batch, is_doomed))
            for entry in deleted:
                yield entry
            await asyncio.sleep(2 * LOCK_POLL_SECONDS)  # so that a writer which is polling for the lock gets it

    async def aclose(self) -> None:
        self._threads.close()

    def _list(self, _: Job) -> Listing:
        if not self._path.exists():
            raise OSError("there is no such folder")
        check_access(self._path)
        return list_folder(self._path)

    def _read_batch(self, names: list[str], _: Job) -> list[Entry]:
        return [entry for name in names if (entry := self._entry(name))]

    def _delete_batch(self, names: list[str], is_doomed: Callable[[Entry], bool], job: Job) -> list[Entry]:
        """Each object is judged twice: first with no lock, to keep that short, and then under it."""
        deleted = []

        def is_still_doomed(name: str) -> bool:
            if (entry := self._entry(name)) is None or not is_doomed(entry):
                return False
            deleted.append(entry)
            return True

        entries = {name: self._entry(name) for name in names}
        unfinished = entries.pop(PARTIAL, None)
        suspects = [name for name, entry in entries.items() if entry is None or is_doomed(entry)]
        if suspects or unfinished:
            writer_died = self._writer.delete(suspects, is_still_doomed, job.abandoned)
            if unfinished and writer_died:
                deleted.append(unfinished)
        return deleted

    def _entry(self, name: str) -> Entry | None:
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := (self._path / name).lstat()).st_mode):
                if name == PARTIAL:
                    return Entry(status.st_size, None, status.st_mtime, is_partial=True, may_have_lost_label=True)
                return Entry(status.st_size, self._labels.read(name), status.st_mtime)
        return None


def _batches(names: list[str]) -> Iterator[list[str]]:
    return (names[start : start + _BATCH] for start in range(0, len(names), _BATCH))
