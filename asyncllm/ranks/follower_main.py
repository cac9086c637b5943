"""A follower's life: it runs the job that the leader sends, and shows that it is alive, until either of them fails.

This file imports no torch, so that the pulse starts at once.
"""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import NoReturn

from asyncllm.ranks.channels import PULSE, PULSE_SECONDS, Channels
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

Fail = Callable[[BaseException], None]
Job = Callable[[Channels, Fail], None]  # the first message that a follower gets


def serve(connections: Sequence[socket.socket], is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Returns when the leader has gone or the job has failed. The job's threads may still be blocked then."""
    channels, failures = Channels.over(connections), SimpleQueue[BaseException]()
    start_thread(lambda: channels.steps.receive()(channels, failures.put), failures.put)
    with contextlib.suppress(OSError):  # the leader has gone
        while is_wanted():
            channels.pulse.sendall(PULSE)
            with contextlib.suppress(Empty):
                return _report(failures.get(timeout=PULSE_SECONDS), channels.pulse)


def start_thread(work: Callable[[], object], fail: Fail) -> threading.Thread:
    def run() -> None:
        try:
            work()
        except BaseException as error:
            fail(error)

    thread = threading.Thread(target=run, name="asyncllm-follower", daemon=True)
    thread.start()
    return thread


def main(descriptors: str) -> NoReturn:
    """The program of `local.py`. It also watches its parent, since a fork of that would keep the connections open."""
    parent = os.getppid()
    try:
        serve([socket.socket(fileno=int(one)) for one in descriptors.split(",")], lambda: os.getppid() == parent)
    finally:
        os._exit(1)


def _report(error: BaseException, pulse: socket.socket) -> None:
    """The traceback is logged only if the leader is still there. Otherwise the error is just how its end has shown."""
    pulse.sendall((str(error) if isinstance(error, StartupError) else repr(error)).encode(errors="replace"))
    if not isinstance(error, StartupError | EOFError):
        logger.error("A rank has failed", exc_info=error)
