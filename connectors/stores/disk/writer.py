"""Adding objects to a folder under a size cap, and deleting them. Processes may share the folder.

Writers take turns under the ledger's lock. One that dies can only leave the ledger's total too high. Nothing is synced
to the device: after a power cut, the object's checksum decides.

The cap is kept in the folder too, so that a writer which was told none can't cut the folder down to the default.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from asyncllm.connectors.label_record import LabelRecord
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.ledger import locked_ledger, opened, record, recorded
from asyncllm.connectors.stores.disk.names import CAP, PARTIAL, PARTIAL_LABEL, list_folder
from asyncllm.connectors.stores.disk.reader import mark_used
from asyncllm.connectors.stores.disk.sharing import Sharing

DEFAULT_CAP = 10 * 2**30
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# On a full disk, each try first frees the object's size. A few suffice unless something else is filling the disk.
_TRIES_ON_A_FULL_DISK = 4
# If those tries fail, nothing is evicted for a full disk for this long, and the pause doubles each time. Otherwise a
# disk that stays full would empty the folder in vain.
_FIRST_PAUSE_SECONDS = 10.0


class FolderWriter:
    """The ledger's lock also keeps the threads of one process apart."""

    def __init__(self, path: Path, max_bytes: int | None, lock_timeout: float, default_cap: int = DEFAULT_CAP) -> None:
        """The first write makes `max_bytes` the folder's cap. If it is None, a folder with none gets `default_cap`."""
        self._path, self._max_bytes, self._lock_timeout, self._default_cap = path, max_bytes, lock_timeout, default_cap
        self._labels = FolderLabels(path)
        self._has_set_cap = False
        self._evicts_again_at, self._eviction_pause = 0.0, _FIRST_PAUSE_SECONDS
        # (last use, name) as of the last scan, oldest last. Whatever was written or used since is newer than all of
        # these, so the list serves until it runs out.
        self._victims: list[tuple[int, str]] | None = None
        self.writes = 0

    def write(self, name: str, value: memoryview, label: LabelRecord, abandoned: threading.Event) -> None:
        """Once `abandoned` is set, the caller may reuse `value`'s memory, so the object is then not stored."""
        sharing = self._make_folder()
        with locked_ledger(self._path, sharing, self._lock_timeout, abandoned) as ledger:
            total = self._recover_total(ledger, rescan=self._victims is None)
            for tries_left in reversed(range(_TRIES_ON_A_FULL_DISK)):
                try:
                    if value.nbytes > (cap := self._cap(total, sharing)):
                        raise OSError(f"a chunk of {value.nbytes} bytes is larger than max_size, {cap} bytes")
                    total = self._make_room(total, cap - value.nbytes)
                    record(ledger, total + value.nbytes)
                    total += value.nbytes - self._replace(name, value, label, sharing, abandoned)
                    self._evicts_again_at, self._eviction_pause = 0.0, _FIRST_PAUSE_SECONDS
                    self.writes += 1
                    break
                except OSError as error:
                    if not (error.errno in _DISK_FULL and total and time.monotonic() >= self._evicts_again_at):
                        raise
                    if not tries_left:
                        self._evicts_again_at = time.monotonic() + self._eviction_pause
                        self._eviction_pause *= 2
                        raise
                    total = self._make_room(total, max(total - value.nbytes, 0))
                finally:
                    record(ledger, total)

    def delete(self, names: Iterable[str], is_doomed: Callable[[str], bool], abandoned: threading.Event) -> bool:
        """Delete those that are still doomed once we have the lock, and the labels of those that are gone already.

        What a dead writer left half-written goes too. It returns whether there was such an object.
        """
        with locked_ledger(self._path, Sharing.of(self._path), self._lock_timeout, abandoned) as ledger:
            had_partial = self._size(PARTIAL) is not None
            total = self._recover_total(ledger, rescan=False)
            try:
                (self._path / PARTIAL_LABEL).unlink(missing_ok=True)
                for name in names:
                    if (size := self._size(name)) is None:
                        self._labels.remove(name)
                    elif is_doomed(name):
                        self._remove(name)
                        total -= size
            finally:
                record(ledger, total)
        return had_partial

    def cap_for(self, recorded_cap: int | None, total: int) -> int:
        """The cap that the next write will keep to."""
        if recorded_cap and (self._has_set_cap or not self._max_bytes):
            return recorded_cap
        # A folder that records no cap but is over the default must have been given a larger one. We can't know it, so
        # we leave room for all that is there and never cut the folder down.
        return self._max_bytes or self._default_cap + (total if total > self._default_cap else 0)

    def _cap(self, total: int, sharing: Sharing) -> int:
        with opened(self._path / CAP, sharing) as file:
            old = recorded(file)
            if (cap := self.cap_for(old, total)) != old:
                record(file, cap)
            self._has_set_cap = True
            return cap

    def _make_folder(self) -> Sharing:
        with suppress(FileNotFoundError):
            return Sharing.of(self._path)
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Sharing.of(self._path)

    def _recover_total(self, ledger: int, *, rescan: bool) -> int:
        with suppress(FileNotFoundError):
            (self._path / PARTIAL).unlink()  # We hold the lock, so whoever left this file has died in mid-write.
            return self._scan()
        total = recorded(ledger)
        return self._scan() if total is None or rescan else total

    def _make_room(self, total: int, target: int) -> int:
        while total > target:
            if not self._victims:
                total = self._scan()
                continue
            last_use, name = self._victims.pop()
            with suppress(FileNotFoundError):
                status = (self._path / name).lstat()
                if status.st_mtime_ns == last_use:
                    self._remove(name)
                    total -= status.st_size
        return total

    def _scan(self) -> int:
        """Rebuild the list of objects to evict, and return the objects' true total size."""
        listing, found = list_folder(self._path), {}
        for name in listing.orphans:  # An engine that knows no labels leaves them behind when it evicts.
            with suppress(PermissionError):
                self._labels.remove(name)
        for name in listing.objects:
            with suppress(FileNotFoundError):
                found[name] = (self._path / name).lstat()
        self._victims = sorted(((status.st_mtime_ns, name) for name, status in found.items()), reverse=True)
        return sum(status.st_size for status in found.values())

    def _size(self, name: str) -> int | None:
        path = self._path / name
        return path.stat().st_size if path.is_file() and not path.is_symlink() else None

    def _remove(self, name: str) -> None:
        (self._path / name).unlink()
        self._labels.remove(name)

    def _replace(
        self, name: str, value: memoryview, label: LabelRecord, sharing: Sharing, abandoned: threading.Event
    ) -> int:
        """Returns the size of the object that was there before."""
        partial = self._path / PARTIAL
        try:
            with open(sharing.create(partial), "wb") as file:
                file.write(value)
            mark_used(partial)
            if abandoned.is_set():
                raise OSError(errno.ECANCELED, "the write was abandoned")
            replaced = self._size(name) or 0
            self._labels.write(name, label, sharing)
            partial.replace(self._path / name)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        return replaced
