"""The two kinds of file in /dev/shm: our staging segments, and a server's pool.

We read and write them with system calls rather than through a mapping. Those release the GIL, take no page faults, and
fail with an error where a mapping would kill the process with SIGBUS.

The server never unmaps a segment, even one that is unregistered and unlinked, so only we can give its memory back. For
that a segment keeps its name while it is in use, and its owner holds a lock on it. The kernel drops the lock when the
owner dies, however it dies, and the next client to start removes each segment that it can lock.
"""

import asyncio
import errno
import fcntl
import mmap
import os
import re
import secrets
import stat
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.lmcache_zmq.staging import CHUNKS
from asyncllm.connectors.stores.lmcache_zmq.wire import ShmDescriptor, TensorView

FOLDER = Path("/dev/shm")

_SEGMENT_NAME = re.compile(r"asyncllm-staging-[0-9a-f]{32}")
_POOL_NAME = re.compile(r"/?(lmcache_l1_pool_[^/\0]*)")
_PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK  # Anyone can put a link or a pipe in the folder.


class _OpenFile:
    _descriptor: int
    _finalizer: "weakref.finalize[..., _OpenFile]"

    def read(self, offset: int, into: memoryview) -> None:
        if os.preadv(self._fileno(), [into], offset) != len(into):
            raise OSError("the shared memory has shrunk")

    def _fileno(self) -> int:
        if not self._finalizer.alive:  # The descriptor's number may by now be another file's.
            raise OSError("the shared memory has been closed")
        return self._descriptor


class ServerPool(_OpenFile):
    """It is opened for reading only, and only under such a name as LMCache gives its pools."""

    def __init__(self, name: str) -> None:
        if not (match := _POOL_NAME.fullmatch(name)):
            raise OSError("its name is not a pool's")
        self._path = FOLDER / match[1]
        self._descriptor = os.open(self._path, os.O_RDONLY | _PLAIN_FILE)
        self._finalizer = weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.size = self._status.st_size
        if not stat.S_ISREG(self._status.st_mode):
            self.close()
            raise OSError("it is not a file")

    @property
    def is_current(self) -> bool:
        """A server that restarts makes a new pool under the same name."""
        with suppress(OSError):
            return os.path.samestat(self._status, self._path.lstat())
        return False

    def close(self) -> None:
        self._finalizer()


class StagingSegment(_OpenFile):
    """A `StagingArea` on the CPU. It takes no memory until `reserve`, and never any before its span."""

    kind, device, event = "shared memory", "cpu", b""

    def __init__(self, chunk_bytes: int) -> None:
        self._path, self._descriptor = _create_locked()
        self._in_use: list[range] = []
        self._rest: _Rest | None = None
        self._finalizer = weakref.finalize(self, _close_own, self._path, self._descriptor, self._in_use, os.getpid())
        try:
            room = os.fstatvfs(self._descriptor)
            # Others need the folder too, so we take more than one chunk only if that leaves them half of what is free.
            chunks = min(max(room.f_bavail * room.f_frsize // 2 // chunk_bytes, 1), CHUNKS)
            start = _round_up(chunk_bytes)
            self.span = range(start, start + chunks * chunk_bytes)
            os.ftruncate(self._descriptor, self.span.stop)
        except BaseException:
            self.close(())
            raise

    def descriptor(self, view: TensorView) -> ShmDescriptor:
        return ShmDescriptor(view, f"/{self._path.name}", self.span.stop)

    async def reserve(self) -> None:
        """Writing to each page takes it now. If the server were the first to, a full folder would kill it."""
        zeros = memoryview(bytes(min(SLICE_BYTES, len(self.span))))
        try:
            for start in self.span[::SLICE_BYTES]:
                self.write(start, zeros[: self.span.stop - start])
                await asyncio.sleep(0)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            needed = f"{len(self.span) / 2**20:.1f} MiB"
            raise OSError(f"{FOLDER} has no room for {needed} of ours (in Docker, raise --shm-size)") from None

    async def wait_for(self, event: bytes) -> None:
        """A server on the CPU has finished the copy when it answers."""

    def write(self, offset: int, value: memoryview) -> None:
        while value:
            count = os.pwrite(self._fileno(), value, offset)
            offset, value = offset + count, value[count:]

    def close(self, in_use: Sequence[range]) -> None:
        self._in_use[:] = in_use
        if in_use and self._finalizer.alive:
            with suppress(OSError):  # We have no descriptor to spare.
                self._rest = _Rest(self._descriptor)
        self._finalizer()

    def free_rest(self) -> None:
        if self._rest is not None:
            self._rest.free()
            self._rest = None


class _Rest(_OpenFile):
    """The pages of a closed segment that were lent to the server for a copy which it never answered."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        self._finalizer = weakref.finalize(self, os.close, self._descriptor)

    def free(self) -> None:
        """A copy that comes even now would store zeros, which fail the object's checksum.

        It would also take the pages anew, which kills the server if the folder is full. So they stay if room is short.
        """
        room = os.fstatvfs(self._descriptor)
        if room.f_bavail * room.f_frsize >= os.fstat(self._descriptor).st_blocks * 512:
            _free_pages(self._descriptor, ())
        self._finalizer()


def remove_orphans() -> None:
    """Remove the segments that dead processes of this user have left."""
    for path in FOLDER.glob("asyncllm-staging-*"):
        with suppress(OSError):  # It is in use, another user's, or already gone.
            if _SEGMENT_NAME.fullmatch(path.name):
                _remove_if_orphan(path)


def _remove_if_orphan(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR | _PLAIN_FILE)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and status.st_nlink == 1:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path, descriptor, ())
    finally:
        os.close(descriptor)


def _create_locked() -> tuple[Path, int]:
    while True:
        path = FOLDER / f"asyncllm-staging-{secrets.token_hex(16)}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:
                return path, descriptor
        os.close(descriptor)  # Another client took it for an orphan in the moment before we locked it.


def _close_own(path: Path, descriptor: int, in_use: Sequence[range], owner: int) -> None:
    try:
        if os.getpid() == owner:  # A forked child that exits must leave its parent's segment alone.
            _remove(path, descriptor, in_use)
    finally:
        os.close(descriptor)


def _remove(path: Path, descriptor: int, in_use: Sequence[range]) -> None:
    _free_pages(descriptor, in_use)
    path.unlink(missing_ok=True)


def _free_pages(descriptor: int, in_use: Sequence[range]) -> None:
    """Free the pages that are not in use. That leaves holes, which unlike a truncation can't crash the server."""
    with suppress(OSError, ValueError), mmap.mmap(descriptor, 0) as memory:  # An empty file can't be mapped.
        start = 0
        for kept in [*sorted(in_use, key=lambda each: each.start), range(_round_up(len(memory)), 0)]:
            if (length := kept.start - kept.start % mmap.PAGESIZE - start) > 0:
                memory.madvise(mmap.MADV_REMOVE, start, length)
            start = _round_up(kept.stop)


def _round_up(size: int) -> int:
    return size + -size % mmap.PAGESIZE
