"""Starts a Ray cluster that only this machine can reach, or joins the user's."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncllm.replicas.fleet import Fleet, Resources
from asyncllm.types.errors import StartupError

# Ray reads these as it is imported, and its processes inherit them.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # else a Ray thread that outlives the shutdown would start a new cluster
    "RAY_DEDUP_LOGS": "0",  # else Ray would hold back log lines that differ only in their numbers
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy program on the machine starves the replicas
}
# Despite its name, this works on any system. It binds Ray to loopback, and keeps Ray from opening a socket towards
# the internet to learn its own address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_OBJECT_STORE_BYTES = 2**29  # only large request bodies pass through it
_CONNECT_SECONDS = 10


@contextmanager
def connect(fleet: Fleet) -> Iterator[list[Resources]]:
    """Starts or joins the cluster, and yields each node's resources. Call it before Ray is imported."""
    os.environ.update(SETTINGS)
    nodes = _start(fleet) if fleet.ray_address is None else _join(fleet.ray_address)
    import ray

    try:
        yield nodes
    finally:
        ray.shutdown()


def start_head(**options: Any) -> Any:
    """Calls `ray.init` for a new cluster, with the dashboard's process patched out.

    Even with the dashboard and usage reports off, Ray would start that process, which asks the metadata services of
    three clouds where it is running. No setting turns that off.
    """
    from unittest import mock

    import ray

    with mock.patch("ray._private.node.Node.start_api_server"):
        return ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **options)


def _start(fleet: Fleet) -> list[Resources]:
    # Without a token, any user of this machine could run code through Ray's ports.
    os.environ.update(LOOPBACK, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    from asyncllm.ops.host import usable_cores

    cores = usable_cores()
    # Ray uses this count only to place replicas, so overstating it lets there be more replicas than cores.
    start_head(num_cpus=max(cores, fleet.max_size * (fleet.cpus_per_replica or 1)), logging_level=logging.WARNING)
    return [node._replace(cpus=cores) for node in _nodes()]


def _join(address: str) -> list[Resources]:
    host, _, port = address.rpartition(":")
    if host in ("localhost", "[::1]") or host.startswith("127."):
        os.environ.update(LOOPBACK)
    import ray

    try:
        # Try the address first, since Ray would keep retrying a dead one for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise StartupError(f"Can't join the Ray cluster at {address}: {error}") from error
    return _nodes()


def _nodes() -> list[Resources]:
    import ray

    living = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Resources(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in living]
