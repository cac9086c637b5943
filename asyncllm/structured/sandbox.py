"""Starts and ends the processes in which llguidance runs.

llguidance checks its budgets only between operations, some of which take seconds and gigabytes, and Rust ends the
process on a stack overflow or a failed allocation. So it runs apart from the engine, under the kernel's limits.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from asyncllm.structured.calls import Batch, Limits, Reply, Spelling, receive, send

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from asyncllm.structured.worker import main; main()"


class Worker:
    """A worker's socket. Once the worker has died, its calls raise `EOFError` or `OSError`."""

    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        self._stream = connection.makefile("rwb")
        try:
            send(self._stream, limits)
            self.pid: int = receive(self._stream)
        except BaseException:
            self.close()
            raise

    def send(self, batch: Batch) -> None:
        send(self._stream, batch)

    def receive(self) -> Reply:
        reply: Reply = receive(self._stream)
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what it had yet to write has no reader
            self._stream.close()


class Sandbox:
    """Any thread may call it. Its processes start on first use, and end when this one does, however that happens."""

    def __init__(self, spell: Callable[[], Spelling]) -> None:
        self._spell = spell
        self._lock = threading.Lock()
        self._server: _ForkServer | None = None
        self._is_closed = False

    def start_worker(self, limits: Limits) -> Worker:
        with self._lock:
            if self._is_closed:
                raise EOFError("the sandbox is closed")
            if self._server is not None:
                with contextlib.suppress(EOFError, OSError):  # something has killed it
                    return self._server.fork(limits)
                self._server.end()
            self._server = _ForkServer()
            self._server.teach(self._spell())
            return self._server.fork(limits)

    def close(self) -> None:
        """Returns once every process has ended, in the middle of a call or not."""
        with self._lock:
            self._is_closed = True
            if self._server is not None:
                self._server.end()


class _ForkServer:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        # Without `site`, so that nothing starts in it but what it needs.
        command = [sys.executable, "-I", "-S", "-c", _MAIN, *sys.path, str(Path(__file__).parents[2])]
        variables = os.environ | {"RUST_BACKTRACE": "0"}  # printing one needs memory, which may be what ran out
        with theirs:
            try:
                # In a session of its own, the terminal's Ctrl-C does not reach it.
                self.process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=variables, start_new_session=True
                )
            except BaseException:
                self._control.close()
                raise
        self.end = weakref.finalize(self, _end, self.process, self._control)

    def teach(self, spelling: Spelling) -> None:
        with self._control.makefile("rwb") as stream:
            send(stream, spelling)
            receive(stream)  # a socket sent before this could be lost in the server's buffered read

    def fork(self, limits: Limits) -> Worker:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return Worker(ours, limits)


def _end(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    """In a fork of the engine this leaves the server alone, since `Popen` signals only a child of its own process."""
    control.close()
    process.terminate()
    process.wait()
