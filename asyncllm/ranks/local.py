"""Starts the followers as children of this process. They are reached through socket pairs, which have no address."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from asyncllm.ops.host import usable_cores
from asyncllm.ranks.channels import CONNECTIONS
from asyncllm.ranks.launcher import Placement, describe_sizes_up_to
from asyncllm.types.errors import StartupError

_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from asyncllm.ranks.follower_main import main; main(sys.argv[1])"


def place(size: int, first: torch.device, share_gpu: bool = False) -> list[Placement]:
    """Ranks on the CPU share the cores out. On GPUs they take one each, from `first` on."""
    if first.type == "cpu":
        return [Placement("cpu", max(usable_cores() // size, 1), ranks_on_device=size)] * size
    if share_gpu:
        return [Placement(str(first), ranks_on_device=size)] * size
    return [Placement(f"cuda:{first.index + rank}") for rank in range(size)]


def check_gpus(size: int, first: torch.device, allowed_sizes: Sequence[int]) -> None:
    if size > (gpus := torch.cuda.device_count() - first.index):
        raise StartupError(
            f"tensor_parallel_size is {size}, but each rank needs a GPU, and from {first} on, there are {gpus}: use "
            f"{describe_sizes_up_to(gpus, allowed_sizes)}, or a Ray cluster that has more"
        )


class LocalLauncher:
    def __init__(self, placements: Sequence[Placement]) -> None:
        self.placements = placements
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> list[Sequence[socket.socket]]:
        with ExitStack() as on_failure:
            connections = [self._start_one(on_failure) for _ in self.placements[1:]]
            on_failure.pop_all()
        return connections

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()

    def _start_one(self, on_failure: ExitStack) -> Sequence[socket.socket]:
        with ExitStack() as stack:
            ours, theirs = [], []
            for _ in range(CONNECTIONS):
                own, other = socket.socketpair()
                ours.append(on_failure.enter_context(own))
                theirs.append(stack.enter_context(other).fileno())
            command = [sys.executable, "-c", _MAIN, ",".join(map(str, theirs)), *sys.path]
            # A process group of its own keeps the terminal's Ctrl-C away. And if we are killed while the follower is
            # stopped, and so can't notice, the system ends that group with SIGHUP.
            self.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=theirs, process_group=0))
        return ours
