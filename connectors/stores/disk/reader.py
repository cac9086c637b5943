"""Looking objects up in a folder, and reading them. That takes no lock, so any number of threads may do it.

An object appears by rename, and its modification time is its last use.
"""

import os
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from asyncllm.connectors.label_record import LabelRecord
from asyncllm.connectors.objects import ObjectKey
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.names import chunk_name

# Takes a function that writes to a reader's buffer without blocking, and returns how many bytes it wrote. If the
# reader has given up and the buffer is no longer ours, it skips the function and returns 0.
IfWanted = Callable[[Callable[[], int]], int]


class FolderReader:
    """An object that has expired is a miss. So is another account's private one, which a write can then replace."""

    def __init__(self, path: Path, identity: bytes, ttl: int | None) -> None:
        """`ttl` is for an object whose own was lost with a damaged label."""
        self._path, self._identity, self._ttl, self._labels = path, identity, ttl, FolderLabels(path)
        self.labels_added = 0

    def find(self, keys: Sequence[ObjectKey], *, touch: bool) -> list[bool]:
        may_expire = self._labels.may_expire()
        return [self._find(key, may_expire, touch) for key in keys]

    def read(self, key: ObjectKey, into: memoryview, if_wanted: IfWanted) -> bool:
        """False if the object is a miss, has another size, or is no longer wanted."""
        name = chunk_name(self._identity, key)
        with suppress(FileNotFoundError, PermissionError), open(self._path / name, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size != len(into) or (self._labels.may_expire() and self._has_expired(name)):
                return False
            self._use(name, key, status)
            done = 0
            while done < len(into) and (count := _read_slice(file.fileno(), done, into, if_wanted)):
                done += count
            return done == len(into)
        return False

    def _find(self, key: ObjectKey, may_expire: bool, touch: bool) -> bool:
        name = chunk_name(self._identity, key)
        try:
            status = os.stat(path := os.path.join(self._path, name))
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(status.st_mode) or (status.st_uid != os.geteuid() and not os.access(path, os.R_OK)):
            return False
        if may_expire and self._has_expired(name):
            return False
        if touch:
            self._use(name, key, status)
        return True

    def _has_expired(self, name: str) -> bool:
        record = self._labels.read(name)
        return record is not None and record.has_expired(time.time())

    def _use(self, name: str, key: ObjectKey, status: os.stat_result) -> None:
        if key.label:
            record = LabelRecord.of(key, status.st_size, written=status.st_mtime)
            self.labels_added += self._labels.add_missing_label(name, record, self._ttl)
        with suppress(OSError):  # a read-only folder still serves
            mark_used(self._path / name)


def mark_used(path: Path) -> None:
    now = time.time_ns()  # The kernel's own timestamps are too coarse to order the uses.
    try:
        os.utime(path, ns=(now, now), follow_symlinks=False)
    except PermissionError:  # Only a file's owner may name a time. Whoever may write to it can ask for the kernel's.
        os.utime(path, follow_symlinks=False)


def _read_slice(descriptor: int, offset: int, buffer: memoryview, if_wanted: IfWanted) -> int:
    """Read straight into the caller's buffer if the kernel has the bytes cached, and otherwise by way of a copy.

    A read that hangs can't be stopped, and might write to the buffer long after the caller has reused it.
    """
    into = buffer[offset : offset + SLICE_BYTES]
    with suppress(OSError):  # The bytes are not cached, or this file system can't tell.
        if count := if_wanted(lambda: os.preadv(descriptor, [into], offset, os.RWF_NOWAIT)):
            return count
    piece = os.pread(descriptor, len(into), offset)

    def copy() -> int:
        into[: len(piece)] = piece
        return len(piece)

    return if_wanted(copy)
