"""A folder of chunk files under a size cap, shared between processes. Blocking; every failure is an OSError.

Readers take no lock: a chunk appears by rename, and its modification time is its last use. Writers take turns under a
lock on the ledger, a file that holds the chunks' total size. A writer that dies can only leave that total too high.
Nothing is synced to the device: after a power cut, the chunk's checksum decides.

The cap is kept in the folder too, so that a writer which was told none can't cut the folder down to the default.
"""

import errno
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asyncllm.connectors.stores import SLICE_BYTES

DEFAULT_CAP = 10 * 2**30
LEDGER = "asyncllm.usage"
CAP = "asyncllm.max_size"
PARTIAL = "asyncllm.partial"
_CHUNK = re.compile(r"asyncllm-[0-9a-f]{32}-[0-9a-f]+\.chunk")
_NUMBER_WIDTH = 20
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# On a full disk, each try first frees the chunk's size. A few suffice unless something else is filling the disk.
_TRIES_ON_A_FULL_DISK = 4
# If those tries fail, nothing is evicted for a full disk for this long, and the pause doubles each time. Otherwise a
# disk that stays full would empty the folder in vain.
_FIRST_PAUSE_SECONDS = 10.0

# Takes a function that writes to a reader's buffer without blocking, and returns how many bytes it wrote. If the
# reader has given up and the buffer is no longer ours, it skips the function and returns 0.
IfWanted = Callable[[Callable[[], int]], int]


def chunk_name(identity: bytes, key: bytes) -> str:
    """Apart from the partial file, only files with such names are ever counted or deleted."""
    return f"asyncllm-{identity.hex()}-{key.hex()}.chunk"


class ChunkFolder:
    """Any number of threads may read, and one may write."""

    def __init__(self, path: Path, max_bytes: int | None, lock_timeout: float, default_cap: int = DEFAULT_CAP) -> None:
        """The first write makes `max_bytes` the folder's cap. If it is None, a folder with none gets `default_cap`."""
        self._path, self._max_bytes, self._lock_timeout, self._default_cap = path, max_bytes, lock_timeout, default_cap
        self._has_set_cap = False
        self._evicts_again_at, self._eviction_pause = 0.0, _FIRST_PAUSE_SECONDS
        # (last use, name) as of the last scan, oldest last. Whatever was written or used since is newer than all of
        # these, so the list serves until it runs out.
        self._victims: list[tuple[int, str]] | None = None

    def has(self, name: str) -> bool:
        return (self._path / name).is_file()

    def read(self, name: str, into: memoryview, if_wanted: IfWanted) -> bool:
        """False if the chunk is missing, has another size, or is no longer wanted."""
        with suppress(FileNotFoundError), open(self._path / name, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != len(into):
                return False
            with suppress(OSError):  # a read-only folder still serves
                _mark_used(file.fileno())
            done = 0
            while done < len(into) and (count := _read_slice(file.fileno(), done, into, if_wanted)):
                done += count
            return done == len(into)
        return False

    def write(self, name: str, value: memoryview, abandoned: threading.Event) -> None:
        """Once `abandoned` is set, the caller may reuse `value`'s memory, so the chunk is then not stored."""
        with self._locked_ledger(abandoned) as ledger:
            total = self._recover_total(ledger)
            for tries_left in reversed(range(_TRIES_ON_A_FULL_DISK)):
                try:
                    if value.nbytes > (cap := self._cap(total)):
                        raise OSError(f"a chunk of {value.nbytes} bytes is larger than max_size, {cap} bytes")
                    total = self._make_room(total, cap - value.nbytes)
                    _record(ledger, total + value.nbytes)
                    total += value.nbytes - self._replace(name, value, abandoned)
                    self._evicts_again_at, self._eviction_pause = 0.0, _FIRST_PAUSE_SECONDS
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
                    _record(ledger, total)

    def _cap(self, total: int) -> int:
        with _opened(self._path / CAP) as file:
            cap = _recorded(file)
            if not cap or (self._max_bytes and not self._has_set_cap):
                # A folder that records no cap but is over the default must have been given a larger one. We can't know
                # it, so we leave room for all that is there and never cut the folder down.
                cap = self._max_bytes or self._default_cap + (total if total > self._default_cap else 0)
                _record(file, cap)
                self._has_set_cap = True
            return cap

    @contextmanager
    def _locked_ledger(self, abandoned: threading.Event) -> Iterator[int]:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _opened(self._path / LEDGER) as ledger:
            deadline = time.monotonic() + self._lock_timeout
            while not _try_lock(ledger):  # polled, since the holder may be a suspended process
                if abandoned.wait(0.001) or time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, f"another process keeps {LEDGER} locked")
            try:
                yield ledger
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing isn't enough if a child was forked meanwhile

    def _recover_total(self, ledger: int) -> int:
        with suppress(FileNotFoundError):
            (self._path / PARTIAL).unlink()  # We hold the lock, so whoever left this file has died in mid-write.
            return self._scan()
        recorded = _recorded(ledger)
        return self._scan() if recorded is None or self._victims is None else recorded

    def _make_room(self, total: int, target: int) -> int:
        while total > target:
            if not self._victims:
                total = self._scan()
                continue
            last_use, name = self._victims.pop()
            with suppress(FileNotFoundError):
                status = (self._path / name).lstat()
                if status.st_mtime_ns == last_use:
                    (self._path / name).unlink()
                    total -= status.st_size
        return total

    def _scan(self) -> int:
        """Rebuild the list of chunks to evict, and return the chunks' true total size."""
        found = {}
        with os.scandir(self._path) as entries:
            for entry in entries:
                if _CHUNK.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found[entry.name] = entry.stat(follow_symlinks=False)
        self._victims = sorted(((status.st_mtime_ns, name) for name, status in found.items()), reverse=True)
        return sum(status.st_size for status in found.values())

    def _replace(self, name: str, value: memoryview, abandoned: threading.Event) -> int:
        """Returns the size of the chunk that was there before."""
        partial, path = self._path / PARTIAL, self._path / name
        try:
            # KV gives away the prompt, so only its owner may read it.
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(value)
                file.flush()
                _mark_used(file.fileno())
            if abandoned.is_set():
                raise OSError(errno.ECANCELED, "the write was abandoned")
            replaced = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        return replaced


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


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Open or create one of the files that hold a single number: the ledger or the cap."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _recorded(descriptor: int) -> int | None:
    digits = os.pread(descriptor, _NUMBER_WIDTH, 0)
    return int(digits) if len(digits) == _NUMBER_WIDTH and digits.isdigit() else None


def _record(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%0*d" % (_NUMBER_WIDTH, min(number, 10**_NUMBER_WIDTH - 1)), 0)


def _mark_used(descriptor: int) -> None:
    now = time.time_ns()  # The kernel's own timestamps are too coarse to order the uses.
    os.utime(descriptor, ns=(now, now))
