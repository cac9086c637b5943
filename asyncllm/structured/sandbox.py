"""Starts and ends the processes in which llguidance runs. `sandbox_main.py` is the program that they run.

llguidance checks its own budgets only between operations, and one operation can take seconds and gigabytes. It is also
written in Rust, which aborts the whole process on a stack overflow or a failed allocation. So it runs apart from the
engine, in worker processes whose CPU time, memory and stack the operating system limits.

The engine starts one fork server, and sends it the vocabulary. The server then forks a worker whenever a mask queue
needs one, and each worker talks to its queue over a socket of its own.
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

from asyncllm.structured.messages import MaskBatch, MaskReply, Vocabulary, WorkerLimits, receive, send

_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from asyncllm.structured.sandbox_main import main; main()"


class WorkerConnection:
    """The engine's end of a worker's socket. Once the worker has died, calls raise `EOFError` or `OSError`."""

    def __init__(self, connection: socket.socket, limits: WorkerLimits) -> None:
        self._stream = connection.makefile("rwb")
        try:
            send(self._stream, limits)
            self.pid: int = receive(self._stream)
        except BaseException:
            self.close()
            raise

    def send(self, batch: MaskBatch) -> None:
        send(self._stream, batch)

    def receive(self) -> MaskReply:
        reply: MaskReply = receive(self._stream)
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):  # closing flushes the stream, which fails if the worker has died
            self._stream.close()


class Sandbox:
    """Thread-safe. Its processes start on first use, and end with the engine's process, even if that is killed."""

    def __init__(self, get_vocabulary: Callable[[], Vocabulary]) -> None:
        self._get_vocabulary = get_vocabulary
        self._lock = threading.Lock()
        self._server: _ForkServer | None = None
        self._is_closed = False

    def start_worker(self, limits: WorkerLimits) -> WorkerConnection:
        with self._lock:
            if self._is_closed:
                raise EOFError("the sandbox is closed")
            if self._server is not None:
                with contextlib.suppress(EOFError, OSError):  # the server has died, so a new one is started below
                    return self._server.fork(limits)
                self._server.end()
            self._server = _ForkServer()
            self._server.send_vocabulary(self._get_vocabulary())
            return self._server.fork(limits)

    def close(self) -> None:
        """Ends every process, even one that is computing a mask, and waits until they are gone."""
        with self._lock:
            self._is_closed = True
            if self._server is not None:
                self._server.end()


class _ForkServer:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        # -I and -S keep start-up hooks (.pth files, sitecustomize) from loading anything else into the sandbox. So it
        # must be told where to import from: the engine's own path, and the folder that holds this package.
        command = [sys.executable, "-I", "-S", "-c", _MAIN, *sys.path, str(Path(__file__).parents[2])]
        # Printing a backtrace needs memory, which a dying worker may have run out of.
        variables = os.environ | {"RUST_BACKTRACE": "0"}
        with theirs:
            try:
                # A session of its own keeps the terminal's Ctrl-C from reaching the sandbox.
                self.process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=variables, start_new_session=True
                )
            except BaseException:
                self._control.close()
                raise
        self.end = weakref.finalize(self, _end, self.process, self._control)

    def send_vocabulary(self, vocabulary: Vocabulary) -> None:
        with self._control.makefile("rwb") as stream:
            send(stream, vocabulary)
            # Wait for the acknowledgement. A socket that was sent sooner could be lost in the server's buffered read.
            receive(stream)

    def fork(self, limits: WorkerLimits) -> WorkerConnection:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return WorkerConnection(ours, limits)


def _end(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    """A forked copy of the engine may run this safely, because `Popen` signals only a child of its own process."""
    control.close()
    process.terminate()
    process.wait()
