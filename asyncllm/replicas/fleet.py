"""How many replicas there are, where they run, and what each gets. It imports no Ray, so that bad flags fail fast."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncllm.ranks.launcher import describe_sizes_up_to
from asyncllm.ranks.ray_cluster import ALL_GPUS_VISIBLE, Resources, check_address, gpus_per_rank, most_cpus
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

TARGET_ONGOING_REQUESTS = 16


@dataclass(frozen=True)
class Fleet:
    """Each field is the flag of `asyncllm serve` with the same name."""

    replicas: int
    max_replicas: int | None = None
    target_ongoing_requests: int = TARGET_ONGOING_REQUESTS
    cpus_per_replica: int | None = None
    ray_address: str | None = None
    tensor_parallel_size: int = 1
    distributed_executor_backend: str | None = None

    def __post_init__(self) -> None:
        if self.max_size < self.replicas:
            raise StartupError(f"--max-replicas must be at least --replicas ({self.replicas}), got {self.max_size}")
        if self.ray_address is not None:
            check_address("--ray-address", self.ray_address)
        if (ranks := self.tensor_parallel_size) > 1 and (self.cpus_per_replica or 0) % ranks:
            raise StartupError(
                f"--cpus-per-replica is shared by a replica's ranks, so it must be a multiple of "
                f"--tensor-parallel-size ({ranks}), got {self.cpus_per_replica}"
            )

    @property
    def max_size(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def actors_per_replica(self) -> int:
        """Each rank is an actor, except under `mp`, where the first starts the others on its own node."""
        return 1 if self.distributed_executor_backend == "mp" else self.tensor_parallel_size

    def resources_per_actor(
        self, nodes: Sequence[Resources], device: str, allowed_sizes: Sequence[int] = (1,)
    ) -> Resources:
        """A whole GPU for each rank if there are any, and the most cores that leave room for all the replicas."""
        actors, ranks = self.actors_per_replica, self.tensor_parallel_size
        gpus, total_gpus = gpus_per_rank(nodes, device) * ranks // actors, sum(node.gpus for node in nodes)
        if gpus and total_gpus < self.max_size * ranks and self.ray_address is None:
            smaller = describe_sizes_up_to(total_gpus // self.max_size, allowed_sizes)
            raise StartupError(
                f"{self.max_size} replicas need {f'{ranks} GPUs' if ranks > 1 else 'a GPU'} each, and this machine has "
                f"{total_gpus}{smaller and f': use --tensor-parallel-size {smaller}'}"
            )
        cpus = (self.cpus_per_replica or 0) // actors or most_cpus(nodes, self.max_size * actors, gpus)
        share = Resources(cpus, gpus)
        # A user's cluster may autoscale, and it is the waiting replicas that make it do so.
        if self.ray_address is not None and (room := share.count_that_fit(nodes) // actors) < self.replicas:
            logger.warning(
                "The cluster has room for %d of the %d replicas: waiting for more nodes", room, self.replicas
            )
        return share

    def placement(self, share: Resources) -> dict[str, Any]:
        """Serve's options. A replica is rank 0, and when it stops, Serve kills every actor in its placement group."""
        options: dict[str, Any] = {"num_cpus": share.cpus, "num_gpus": share.gpus}
        if self.actors_per_replica == 1:
            return {"ray_actor_options": options}
        return {
            "ray_actor_options": options | ({"runtime_env": ALL_GPUS_VISIBLE} if share.gpus else {}),
            "placement_group_bundles": [share.bundle()] * self.actors_per_replica,
            "placement_group_strategy": "PACK",
        }


def memory_shares_on_node(cores: int, threads: int, actors: int, max_replicas: int) -> int:
    """Into how many parts to divide a node's memory, for a replica that has `actors` of `threads` each there."""
    return max(min(math.ceil(cores // threads / actors), max_replicas), 1)
