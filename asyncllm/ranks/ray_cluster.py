"""Finds and joins a Ray cluster, for ranks and for replicas. Ray is optional, so it is imported only when used."""

import importlib.util
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

# Despite its name, this works on any system. It binds Ray to loopback, and keeps Ray from opening a socket towards
# the internet to learn its own address.
LOOPBACK_ONLY_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# For the actor of a rank. Ray would show it only its own GPU, and NCCL may then copy through the host's memory, where
# it could have gone straight from one GPU to the next.
ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}

_CONNECT_SECONDS = 10


class Resources(NamedTuple):
    """What a node has, or what an actor takes."""

    cpus: int
    gpus: int

    def bundle(self) -> dict[str, float]:
        return {name: count for name, count in zip(("CPU", "GPU"), self, strict=True) if count}

    def count_that_fit(self, nodes: Sequence["Resources"]) -> int:
        """How many actors that each take this much fit on those nodes."""
        return sum(min(has // takes for has, takes in zip(node, self, strict=True) if takes) for node in nodes)


def gpus_per_rank(nodes: Sequence[Resources], device: str) -> int:
    return int(device == "cuda" or (device == "auto" and any(node.gpus for node in nodes)))


def most_cpus(nodes: Sequence[Resources], actors: int, gpus: int) -> int:
    """The most cores that each actor can have beside its GPUs, or 1 if they don't all fit."""
    counts = range(1, max(node.cpus for node in nodes) + 1)
    return max((cpus for cpus in counts if Resources(cpus, gpus).count_that_fit(nodes) >= actors), default=1)


def check_installed(wanted_by: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise StartupError(f"{wanted_by} needs Ray: install asyncllm with its ray extra, as in pip install '.[ray]'")


def check_address(name: str, address: str) -> None:
    if not re.fullmatch(r"([\w.-]+|\[[\da-f:]+\]):\d{1,5}", address):
        raise StartupError(f"{name} must be the head node's HOST:PORT, got {address!r}")


def find_cluster() -> bool:
    """Whether there is one. A process that is on none yet joins RAY_ADDRESS, or else the cluster of `ray start`."""
    check_installed("distributed_executor_backend ray")
    import ray
    from ray._private.services import get_ray_address_from_environment

    if ray.is_initialized():
        return True
    try:
        address = get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    except ConnectionError:
        raise StartupError("RAY_ADDRESS is auto, but no Ray cluster runs on this machine") from None
    if not address:
        logger.warning("There is no Ray cluster, so all ranks run on this machine. To join one, set RAY_ADDRESS")
        return False
    check_address("RAY_ADDRESS", address)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        join(address)
    finally:  # Ray replaces the program's own handler
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
    return True


def join(address: str) -> None:
    host, _, port = address.rpartition(":")
    if is_loopback := host in ("localhost", "[::1]") or host.startswith("127."):
        os.environ.update(LOOPBACK_ONLY_ENV)
    import ray
    from ray._private import ray_constants

    if is_loopback:  # Ray may have been imported before the variable was set
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        # Try the address first, since Ray would keep retrying a dead one for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise StartupError(f"Can't join the Ray cluster at {address}: {error}") from error


def living_nodes() -> dict[str, Resources]:
    """By their ids."""
    import ray

    living = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: Resources(int(has.get("CPU", 0)), int(has.get("GPU", 0))) for name, has in living.items()}
