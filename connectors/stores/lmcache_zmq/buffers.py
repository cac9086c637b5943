"""A caller's buffer, and the copies between it and a server's memory or ours."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncllm.connectors.stores import SLICE_BYTES

Source = Callable[[memoryview], Awaitable[None]]  # fills the buffer with a stored value's next bytes
Consumer = Callable[[Source, memoryview], Awaitable[bool]]  # takes in a whole value, given the caller's buffer
Copy = Callable[[int, memoryview], None]  # reads or writes some memory, at an offset


class BorrowedBuffer:
    """A caller's buffer, as used by an exchange that may outlive the call.

    When the call returns, it revokes the buffer. An exchange that is using the buffer is then cancelled at once. Any
    other runs on until its next `check` or `use`.
    """

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer.cast("B")
        self._revoked = False
        self._user: asyncio.Task[Any] | None = None

    def check(self) -> None:
        if self._revoked:
            raise asyncio.CancelledError

    @contextmanager
    def use(self) -> Iterator[memoryview]:
        self.check()
        self._user = asyncio.current_task()
        try:
            yield self._buffer
        finally:
            self._user = None

    def revoke(self) -> None:
        self._revoked = True
        if self._user is not None:
            self._user.cancel()


async def copy_in_slices(copy: Copy, offset: int, buffer: memoryview) -> None:
    for start in range(0, len(buffer), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        copy(offset + start, buffer[start : start + SLICE_BYTES])


def source_at(read: Copy, offset: int) -> Source:
    async def source(into: memoryview) -> None:
        nonlocal offset
        await copy_in_slices(read, offset, into)
        offset += len(into)

    return source


async def fill(source: Source, into: memoryview) -> bool:
    await source(into)
    return True


async def compare(source: Source, value: memoryview) -> bool:
    same = True
    for start in range(0, len(value), SLICE_BYTES):
        ours = value[start : start + SLICE_BYTES]
        theirs = bytearray(len(ours))
        await source(memoryview(theirs))
        same = same and theirs == ours
        await asyncio.sleep(0)
    return same
