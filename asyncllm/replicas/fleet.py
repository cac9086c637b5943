"""How many replicas there are, where they run, and what each gets. It imports no Ray, so that bad flags fail fast."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncllm.types.errors import StartupError

TARGET_ONGOING_REQUESTS = 16


class Resources(NamedTuple):
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Fleet:
    """Each field is the flag of `asyncllm serve` with the same name."""

    replicas: int
    max_replicas: int | None = None
    target_ongoing_requests: int = TARGET_ONGOING_REQUESTS
    cpus_per_replica: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if self.max_size < self.replicas:
            raise StartupError(f"--max-replicas must be at least --replicas ({self.replicas}), got {self.max_size}")
        if self.ray_address is not None and not re.fullmatch(r"([\w.-]+|\[[\da-f:]+\]):\d{1,5}", self.ray_address):
            raise StartupError(f"--ray-address must be the head node's HOST:PORT, got {self.ray_address!r}")

    @property
    def max_size(self) -> int:
        return self.max_replicas or self.replicas

    def resources_per_replica(self, nodes: Sequence[Resources], device: str) -> Resources:
        """What one replica gets: a whole GPU if there are any, and the most cores that leave room for all."""
        total_gpus = sum(node.gpus for node in nodes)
        gpus = int(device == "cuda" or (device == "auto" and total_gpus > 0))
        if gpus and total_gpus < self.max_size and self.ray_address is None:  # a user's cluster may gain nodes
            raise StartupError(f"{self.max_size} replicas need a GPU each, and this machine has {total_gpus}")

        def room(cpus: int) -> int:
            return sum(min(node.cpus // cpus, node.gpus) if gpus else node.cpus // cpus for node in nodes)

        fitting = [cpus for cpus in range(1, max(node.cpus for node in nodes) + 1) if room(cpus) >= self.max_size]
        return Resources(self.cpus_per_replica or max(fitting, default=1), gpus)
