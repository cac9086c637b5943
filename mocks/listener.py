"""Starts and stops the mock's thread and sockets. Both protocols use it."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress

HOST = "127.0.0.1"


class Peer:
    """One accepted connection. Reads and writes raise OSError once the client has reset it."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    async def read(self, count: int) -> bytearray:
        """Returns fewer than `count` bytes if the client closes the connection."""
        loop, data = asyncio.get_running_loop(), bytearray()
        while len(data) < count and (part := await loop.sock_recv(self._socket, min(count - len(data), 1 << 18))):
            data += part
            await asyncio.sleep(0)  # A client that never pauses must not hold up other clients, or a stop.
        return data

    async def write(self, data: bytes | memoryview) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    def reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


Handler = Callable[[Peer], Coroutine[None, None, None]]


class Listener:
    """It may be started and stopped from any thread, any number of times."""

    def __init__(self, handler: Handler, port: int) -> None:
        self.port = port
        self._handler = handler
        self._starting = threading.Lock()
        self._handoff = threading.Lock()
        self._published: _ServerThread | None = None  # The running server. Whoever takes it from here must close it.
        self._latest: _ServerThread | None = None  # The last one started, which other callers wait on while it closes.

    def start(self, prepare: Callable[[], None]) -> None:
        """Returns once connections are being accepted. `prepare` runs while nothing is being served."""
        with self._starting:
            if self._published is not None:
                raise RuntimeError(f"the mock is already running on port {self.port}")
            if self._latest is not None:
                self._latest.closed.wait()
            prepare()
            run = _ServerThread(self._handler, self.port)
            self.port = run.port
            self._exchange(run)
            self._latest = run

    def stop(self) -> bool:
        """Returns once the thread and every socket are gone. Only the caller that closed them gets True."""
        latest = self._latest  # Read this first, or we might wait on a server that starts after the exchange.
        if (owned := self._exchange(None)) is not None:
            owned.close()
        elif latest is not None:
            latest.closed.wait()
        return owned is not None

    def _exchange(self, new: "_ServerThread | None") -> "_ServerThread | None":
        with self._handoff:
            old = self._published
            self._published = new
        return old


class _ServerThread:
    """One listening socket and the thread that serves it. It is accepting by the time it is constructed."""

    def __init__(self, handler: Handler, port: int) -> None:
        self.closed = threading.Event()
        self._handler = handler
        self._tasks: set[asyncio.Task[None]] = set()
        self._socket = socket.create_server((HOST, port))
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()
        self._loop.add_reader(self._socket, self._accept)
        accepting = threading.Event()
        self._loop.call_soon(accepting.set)
        self._thread = threading.Thread(target=self._serve, name=f"mock-lmcache-{self.port}", daemon=True)
        self._thread.start()
        accepting.wait()

    def close(self) -> None:
        # The thread waits in its loop's selector, not in accept(), and the loop's own pipe wakes it.
        # The socket is closed only after the join, when nothing can be using it.
        try:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._socket.close()
        finally:
            self.closed.set()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.remove_reader(self._socket)
        self._loop.run_until_complete(self._cancel_tasks())

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        connection.setblocking(False)
        task = self._loop.create_task(self._handle(Peer(connection)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # A `finally` in the task would not do, since a task that is cancelled before its first step never runs it.
        task.add_done_callback(lambda _: connection.close())

    async def _handle(self, peer: Peer) -> None:
        with suppress(OSError):
            await self._handler(peer)
