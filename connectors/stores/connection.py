"""A TCP connection that moves bytes straight between the kernel and its caller's buffers.

It asks the loop only whether the socket is ready, and does all I/O in the calling task. So it behaves alike on
asyncio's loop and on uvloop, and nothing touches a buffer once that task has been cancelled.
"""

import asyncio
import errno
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from asyncllm.connectors.stores import SLICE_BYTES

_T = TypeVar("_T")

_QUICKACK: int | None = getattr(socket, "TCP_QUICKACK", None)  # Linux only
_FIRST_WINDOW_BYTES = 4 << 20


class TcpConnection:
    """One task may use it at a time. Every failure is an OSError, after which the connection must be closed."""

    def __init__(self, family: int, timeout: float, slice_bytes: int = SLICE_BYTES) -> None:
        """`timeout` bounds the connect, and each slice of a transfer."""
        self.received = 0  # bytes so far
        self._timeout, self._slice_bytes = timeout, slice_bytes
        self._wake: asyncio.Future[None] | None = None
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def connect(self, address: tuple[Any, ...]) -> None:
        await self._when_ready(self._try_connect, address, self._deadline(), writing=True)
        if sys.platform == "linux":
            # A new socket's receive buffer is small, and takes a chunk or two to grow. Asking for a high low-water mark
            # grows it at once. SO_RCVBUF would too, but would also keep it from growing further on a distant link.
            for mark in (_FIRST_WINDOW_BYTES, 1):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)

    async def send(self, data: bytes | memoryview) -> None:
        await self._transfer(self._socket.send, memoryview(data), writing=True)

    async def receive(self, into: bytearray | memoryview) -> None:
        await self._transfer(self._try_receive, memoryview(into), writing=False)

    def reset_on_close(self, enabled: bool) -> None:
        """While enabled, a close sends a TCP reset. That holds even when the kernel closes for a killed process."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", enabled, 0))

    def close(self) -> None:
        """A call that is waiting on the socket fails at once."""
        self._stop_waiting()
        self._socket.close()

    def _try_connect(self, address: tuple[Any, ...]) -> None:
        if (code := self._socket.connect_ex(address)) not in (0, errno.EISCONN):
            raise OSError(code, os.strerror(code))  # While the connect is in progress, this is a BlockingIOError.

    def _try_receive(self, into: memoryview) -> int:
        if _QUICKACK is not None:
            # A peer that leaves Nagle's algorithm on holds back small writes until our ACK, which would be 40 ms late.
            self._socket.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)
        if not (count := self._socket.recv_into(into)):
            raise ConnectionError("the server closed the connection")
        self.received += count
        return count

    async def _transfer(self, move: Callable[[memoryview], int], buffer: memoryview, *, writing: bool) -> None:
        for start in range(0, len(buffer), self._slice_bytes):
            if start:
                await asyncio.sleep(0)
            rest, deadline = buffer[start : start + self._slice_bytes], self._deadline()
            while rest:
                rest = rest[await self._when_ready(move, rest, deadline, writing=writing) :]

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._timeout

    async def _when_ready(
        self, attempt: Callable[[Any], _T], argument: object, deadline: float, *, writing: bool
    ) -> _T:
        loop = asyncio.get_running_loop()
        while True:
            # The attempt comes before the deadline's check, so that a late loop isn't blamed on the peer.
            with suppress(BlockingIOError):
                return attempt(argument)
            if loop.time() >= deadline:
                raise TimeoutError(f"the server stalled for {self._timeout:g} s")
            self._wake = wake = loop.create_future()
            (loop.add_writer if writing else loop.add_reader)(self._socket.fileno(), self._stop_waiting)
            timer = loop.call_at(deadline, self._stop_waiting)
            try:
                await wake
            finally:
                timer.cancel()
                self._stop_waiting()

    def _stop_waiting(self) -> None:
        wake, self._wake = self._wake, None
        if wake is None or wake.get_loop().is_closed():
            return
        # This must precede the close: the descriptor's number may at once belong to another socket.
        wake.get_loop().remove_reader(self._socket.fileno())
        wake.get_loop().remove_writer(self._socket.fileno())
        if not wake.done():
            wake.set_result(None)
