"""Followers as threads of the test's own process. All else is real, but no process has to import torch."""

import os
import socket
import threading
from contextlib import contextmanager
from unittest.mock import patch

from asyncllm.ops.rank_group import RankGroup
from asyncllm.ranks import follower_main, local
from asyncllm.ranks.channels import CONNECTIONS

# Torch's own libuv opens a pipe for the life of the process. Open it now, or the leak check would blame a test.
RankGroup().listen("127.0.0.1")


class ThreadLauncher:
    def __init__(self, placements, theirs):
        """The followers' ends of the connections are added to `theirs`."""
        self.placements, self._threads, self._theirs = placements, [], theirs

    def start(self):
        connections = []
        for _ in self.placements[1:]:
            ours, theirs = zip(*(socket.socketpair() for _ in range(CONNECTIONS)), strict=True)
            self._threads.append(threading.Thread(target=follower_main.serve, args=[theirs]))
            self._threads[-1].start()
            self._theirs += theirs
            connections.append(ours)
        return connections

    def kill(self):
        """The leader has hung up by now, which ends a follower that is not stuck."""
        for thread in self._threads:
            thread.join()


@contextmanager
def ranks_in_threads():
    """At its end it clears away what a process's exit would."""
    connections = []
    try:
        with patch.object(local, "LocalLauncher", lambda placements: ThreadLauncher(placements, connections)):
            yield
    finally:
        for thread in threading.enumerate():
            if thread.name == "asyncllm-follower":
                thread.join(30)
        for connection in connections:
            os.close(connection.detach())
