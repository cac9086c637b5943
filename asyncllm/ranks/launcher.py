"""What the engine needs of whatever starts its followers: `local.py` on one machine, or Ray."""

import socket
from collections.abc import Sequence
from typing import NamedTuple, Protocol

LOOPBACK = "127.0.0.1"


class Placement(NamedTuple):
    """Where one rank runs."""

    device: str  # as the setting of that name, in the rank's own process
    threads: int | None = None  # for the CPU kernels; None for all usable cores
    ranks_on_device: int = 1  # how many ranks, itself included, share its device's memory
    host: str = LOOPBACK  # the address at which the other ranks reach it, and the only one that it listens on


class Launcher(Protocol):
    @property
    def placements(self) -> Sequence[Placement]:
        """One for each rank, the leader's first."""

    def start(self) -> Sequence[Sequence[socket.socket]]:
        """Start the followers, and return `channels.CONNECTIONS` connected sockets for each, which the caller closes.

        A follower passes their other ends, in order, to `follower_main.serve`, and must exit when that returns.
        """

    def kill(self) -> None:
        """End every follower, even one that hangs, and give back what was reserved. Any thread may call it, again."""


def describe_sizes_up_to(most: int, allowed_sizes: Sequence[int]) -> str:
    """What a launcher suggests when it has too few devices."""
    return " or ".join(str(size) for size in allowed_sizes if size <= most)
