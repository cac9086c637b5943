"""Starts the followers as Ray actors, on any nodes of the cluster that `ray_cluster.find_cluster` has found.

The leader owns the actors, and any placement group that it makes, so Ray ends them if the leader is killed.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from asyncllm.ranks import ray_group, tickets
from asyncllm.ranks.channels import CONNECTIONS
from asyncllm.ranks.launcher import Placement
from asyncllm.ranks.ray_cluster import ALL_GPUS_VISIBLE
from asyncllm.ranks.ray_follower import FollowerActor, device_of, given_gpus
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

START_SECONDS = 120  # for the actors' processes to start, and again for them to connect
KILL_SECONDS = 5  # how long `kill` waits for the cluster's head to take the order


class RayLauncher:
    """Making one takes the devices and starts the actors, so it must be killed even if it is never started."""

    def __init__(self, size: int, device: str, allowed_sizes: Sequence[int]) -> None:
        """`device` is the setting of that name."""
        if device not in ("auto", "cpu", "cuda"):
            raise StartupError(f"Ray gives each rank its device, so device must be auto, cpu or cuda, not {device!r}")
        assert ray.is_initialized(), "else Ray would start a cluster that is open to the network"
        self._actors: list[Any] = []
        given = ray.util.get_current_placement_group()
        self._group, self._owns_group = given or ray_group.request_group(size, device, allowed_sizes), given is None
        with ExitStack() as on_failure, _explained():
            on_failure.callback(self.kill)
            if self._owns_group:
                ray_group.wait_for_group(self._group, allowed_sizes)
            else:
                ray_group.check_given_group(self._group, size, device, allowed_sizes)
            self._uses_gpus = ray_group.uses_gpus(self._group, device)
            self.placements = self._place(size)
            on_failure.pop_all()

    def start(self) -> list[Sequence[socket.socket]]:
        drawn = [[tickets.Ticket.draw() for _ in range(CONNECTIONS)] for _ in self._actors]
        with tickets.listen(self.placements[0].host) as listener, _explained():
            address, deadline = listener.getsockname()[:2], time.monotonic() + START_SECONDS
            calls = [
                actor.serve.remote(address, own, self._variables(placement))
                for actor, own, placement in zip(self._actors, drawn, self.placements[1:], strict=True)
            ]

            def check() -> None:
                ray.get(ray.wait(calls, timeout=0)[0])  # a call ends only with an error
                if time.monotonic() > deadline:
                    raise StartupError(f"the ranks on Ray have not all connected within {START_SECONDS} s")

            connections = iter(tickets.admit(listener, [ticket for own in drawn for ticket in own], check))
        return [[next(connections) for _ in own] for own in drawn]

    def kill(self) -> None:
        """A follower's node gives it five seconds to exit, and then sends SIGKILL."""
        # Ray's calls wait for a head that has gone. Its nodes then end all their actors anyway.
        order = threading.Thread(target=self._give_back, name="asyncllm-ray-kill", daemon=True)
        with suppress(RuntimeError):  # Python is exiting, and Ray ends what an exited process owned
            order.start()
            order.join(KILL_SECONDS)

    def _give_back(self) -> None:
        if not ray.is_initialized():  # a process that leaves the cluster loses all that it owned
            return
        with suppress(RayError, ValueError):  # this process has reconnected to Ray, so the handles are stale
            for actor in self._actors:
                ray.kill(actor)
            if self._owns_group:
                ray.util.remove_placement_group(self._group)

    def _place(self, size: int) -> list[Placement]:
        for rank in range(1, size):
            self._actors.append(self._in_bundle(rank, FollowerActor).remote())
        located = [actor.locate.remote() for actor in self._actors]
        places = [(ray.util.get_node_ip_address(), self._leaders_device())]
        for host, device, process in ray.get(located, timeout=START_SECONDS):
            logger.info("Rank %d is process %d at %s, on %s", len(places), process, host, device)
            places.append((host, device))
        if self._uses_gpus:  # Ray gives each rank a whole one
            return [Placement(device, host=host) for host, device in places]
        cores = [max(int(bundle.get("CPU", 1)), 1) for bundle in self._group.bundle_specs]
        return [
            Placement(device, cores[rank], places.count((host, device)), host)
            for rank, (host, device) in enumerate(places)
        ]

    def _leaders_device(self) -> str:
        if not self._uses_gpus:
            return "cpu"
        # Only a task in the bundle can see which GPU it stands for, unless this process has taken that GPU itself.
        gpus = [] if self._owns_group else given_gpus()
        return device_of((gpus or ray.get(self._in_bundle(0, given_gpus).remote(), timeout=START_SECONDS))[0])

    def _in_bundle(self, index: int, code: Any) -> Any:
        bundle = self._group.bundle_specs[index]
        # Ray sets OMP_NUM_THREADS from an actor's cores. The leader may hold those of the first bundle.
        options: dict[str, Any] = {"num_cpus": bundle.get("CPU", 0) if index else 0}
        if self._uses_gpus:
            options |= {"num_gpus": 1, "runtime_env": ALL_GPUS_VISIBLE}
        return ray.remote(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index), **options)(code)

    def _variables(self, placement: Placement) -> dict[str, str]:
        """What keeps a follower to its part of its node. An actor has the node's environment, not the leader's."""
        variables = {"ASYNCLLM_NUM_THREADS": str(placement.threads)} if placement.threads else {}
        if (engines := os.environ.get("ASYNCLLM_NUM_ENGINES", "")).isdecimal():
            # Each rank gets as large a part of its node's memory as the leader does.
            shares_per_node = int(engines) * self.placements[0].ranks_on_device
            variables["ASYNCLLM_NUM_ENGINES"] = str(-(-shares_per_node // placement.ranks_on_device))
        return variables


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise StartupError(f"a rank has failed to start on Ray: {cause}") from error
