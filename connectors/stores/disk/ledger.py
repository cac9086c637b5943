"""The two files that hold a single number: the ledger, with the objects' total size, and the cap.

Whoever adds or deletes an object holds a lock on the ledger.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncllm.connectors.stores.disk.names import LEDGER
from asyncllm.connectors.stores.disk.sharing import PRIVATE, Sharing

LOCK_POLL_SECONDS = 0.001
_NUMBER_WIDTH = 20


@contextmanager
def locked_ledger(folder: Path, sharing: Sharing, timeout: float, abandoned: threading.Event) -> Iterator[int]:
    with opened(folder / LEDGER, sharing) as ledger:
        deadline = time.monotonic() + timeout
        while not _try_lock(ledger):  # polled, since the holder may be a suspended process
            if abandoned.wait(LOCK_POLL_SECONDS) or time.monotonic() > deadline:
                raise OSError(errno.EBUSY, f"another process keeps {LEDGER} locked")
        try:
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # closing isn't enough if a child was forked meanwhile


@contextmanager
def opened(path: Path, sharing: Sharing) -> Iterator[int]:
    """Creates the file if it is missing."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, PRIVATE)
    try:
        sharing.apply(descriptor)  # The folder may have been shared since the file was made.
        yield descriptor
    finally:
        os.close(descriptor)


def peek(path: Path) -> int | None:
    """Read a number with no lock, and without creating its file. None if it is missing or damaged."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        return recorded(descriptor)
    finally:
        os.close(descriptor)


def recorded(descriptor: int) -> int | None:
    digits = os.pread(descriptor, _NUMBER_WIDTH, 0)
    return int(digits) if len(digits) == _NUMBER_WIDTH and digits.isdigit() else None


def record(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%0*d" % (_NUMBER_WIDTH, min(max(number, 0), 10**_NUMBER_WIDTH - 1)), 0)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
