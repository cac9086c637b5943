"""The life cycle of the mock's thread and sockets. It knows no protocol."""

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
        """Comes back short if the client closes."""
        loop, data = asyncio.get_running_loop(), bytearray()
        while len(data) < count and (part := await loop.sock_recv(self._socket, min(count - len(data), 1 << 18))):
            data += part
            await asyncio.sleep(0)  # a client that never pauses must not hold up the others, or a stop
        return data

    async def write(self, data: bytes | memoryview) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    def reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


Handler = Callable[[Peer], Coroutine[None, None, None]]


class Listener:
    """Starts and stops from any thread, any number of times."""

    def __init__(self, handler: Handler, port: int) -> None:
        self.port = port
        self._handler = handler
        self._starting = threading.Lock()
        self._handoff = threading.Lock()
        self._published: _Run | None = None  # whoever takes it from here must close it
        self._latest: _Run | None = None

    def start(self, prepare: Callable[[], None]) -> None:
        """Returns once connections are being accepted. `prepare` runs while nothing is being served."""
        with self._starting:
            if self._published is not None:
                raise RuntimeError(f"the mock is already running on port {self.port}")
            if self._latest is not None:
                self._latest.closed.wait()
            prepare()
            run = _Run(self._handler, self.port)
            self.port = run.port
            self._exchange(run)
            self._latest = run

    def stop(self) -> bool:
        """Returns once the thread and every socket are gone: True to the one caller that closed them."""
        latest = self._latest  # read first, so as never to wait for a run that starts after the exchange
        if (owned := self._exchange(None)) is not None:
            owned.close()
        elif latest is not None:
            latest.closed.wait()
        return owned is not None

    def _exchange(self, new: "_Run | None") -> "_Run | None":
        with self._handoff:
            old = self._published
            self._published = new
        return old


class _Run:
    """One listening socket and the thread that serves it. It is accepting by the time it is constructed."""

    def __init__(self, handler: Handler, port: int) -> None:
        self.closed = threading.Event()
        self._handler = handler
        self._sessions: set[asyncio.Task[None]] = set()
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
        self._loop.run_until_complete(self._end_sessions())

    async def _end_sessions(self) -> None:
        for session in self._sessions:
            session.cancel()
        if self._sessions:
            await asyncio.wait(self._sessions)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        connection.setblocking(False)
        session = self._loop.create_task(self._session(Peer(connection)))
        self._sessions.add(session)
        session.add_done_callback(self._sessions.discard)
        # Not in a `finally`, which a task that is cancelled before its first step never reaches.
        session.add_done_callback(lambda _: connection.close())

    async def _session(self, peer: Peer) -> None:
        with suppress(OSError):
            await self._handler(peer)
