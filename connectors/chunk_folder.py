"""A folder of chunk files under a size cap, shared between processes. Blocking; every failure is an OSError.

Readers take no lock: a chunk appears by rename, and its modification time is its last use. Writers take turns under a
lock on the ledger, a file that holds the chunks' total size. A writer that dies can only leave that total too high.
Nothing is synced to the device: after a power cut, the chunk's checksum decides.
"""

import errno
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LEDGER = "asyncllm.usage"
PARTIAL = "asyncllm.partial"
_CHUNK = re.compile(r"asyncllm-[0-9a-f]{32}-[0-9a-f]+\.chunk")
_LEDGER_WIDTH = 20


def chunk_name(identity: bytes, key: bytes) -> str:
    """Apart from the partial file, only files with such names are ever counted or deleted."""
    return f"asyncllm-{identity.hex()}-{key.hex()}.chunk"


class ChunkFolder:
    """Any number of threads may read, and one may write."""

    def __init__(self, path: Path, max_bytes: int, lock_timeout: float) -> None:
        self._path, self._max_bytes, self._lock_timeout = path, max_bytes, lock_timeout
        # (last use, name) as of the last scan, oldest last. Whatever was written or used since is newer than all of
        # these, so the list serves until it runs out.
        self._victims: list[tuple[int, str]] | None = None

    def has(self, name: str) -> bool:
        return (self._path / name).is_file()

    def read(self, name: str, into: memoryview) -> bool:
        try:
            with open(self._path / name, "rb") as file:
                if os.fstat(file.fileno()).st_size != into.nbytes or file.readinto(into) != into.nbytes:
                    return False
                with suppress(OSError):  # a read-only folder still serves
                    _mark_used(file.fileno())
                return True
        except FileNotFoundError:
            return False

    def write(self, name: str, value: memoryview, abandoned: threading.Event) -> None:
        """Setting `abandoned` ends the wait for another process's lock."""
        if value.nbytes > self._max_bytes:
            raise OSError(f"a chunk of {value.nbytes} bytes is larger than max_size, {self._max_bytes} bytes")
        with self._locked_ledger(abandoned) as ledger:
            total = self._make_room(self._recover_total(ledger), self._max_bytes - value.nbytes)
            _record(ledger, total + value.nbytes)
            try:
                total += value.nbytes - self._replace(name, value)
            finally:
                _record(ledger, total)

    @contextmanager
    def _locked_ledger(self, abandoned: threading.Event) -> Iterator[int]:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        ledger = os.open(self._path / LEDGER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            deadline = time.monotonic() + self._lock_timeout
            while not _try_lock(ledger):  # polled, since the holder may be a suspended process
                if abandoned.wait(0.001) or time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, f"another process keeps {LEDGER} locked")
            try:
                yield ledger
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing isn't enough if a child was forked meanwhile
        finally:
            os.close(ledger)

    def _recover_total(self, ledger: int) -> int:
        with suppress(FileNotFoundError):
            (self._path / PARTIAL).unlink()  # we hold the lock, so its writer is dead
            return self._scan()
        recorded = os.pread(ledger, _LEDGER_WIDTH, 0)
        trusted = self._victims is not None and len(recorded) == _LEDGER_WIDTH and recorded.isdigit()
        return int(recorded) if trusted else self._scan()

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
        """List the victims anew, and return the true total."""
        found = {}
        with os.scandir(self._path) as entries:
            for entry in entries:
                if _CHUNK.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found[entry.name] = entry.stat(follow_symlinks=False)
        self._victims = sorted(((status.st_mtime_ns, name) for name, status in found.items()), reverse=True)
        return sum(status.st_size for status in found.values())

    def _replace(self, name: str, value: memoryview) -> int:
        """Returns the size of the chunk that was there before."""
        partial, path = self._path / PARTIAL, self._path / name
        try:
            # KV gives away the prompt, so only its owner may read it.
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(value)
                file.flush()
                _mark_used(file.fileno())
            replaced = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        return replaced


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _record(ledger: int, total: int) -> None:
    os.pwrite(ledger, b"%0*d" % (_LEDGER_WIDTH, total), 0)


def _mark_used(descriptor: int) -> None:
    now = time.time_ns()  # the kernel's own stamps are too coarse to order uses
    os.utime(descriptor, ns=(now, now))
