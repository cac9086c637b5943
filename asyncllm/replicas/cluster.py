"""Starts a Ray cluster that only this machine can reach, or joins the user's."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncllm.ranks.ray_cluster import LOOPBACK_ONLY_ENV, Resources, join, living_nodes
from asyncllm.replicas.fleet import Fleet

# Ray reads these as it is imported, and its processes inherit them.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # else a Ray thread that outlives the shutdown would start a new cluster
    "RAY_DEDUP_LOGS": "0",  # else Ray would hold back log lines that differ only in their numbers
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy program on the machine starves the replicas
}

_OBJECT_STORE_BYTES = 2**29  # only large request bodies pass through it


@contextmanager
def connect(fleet: Fleet) -> Iterator[list[Resources]]:
    """Starts or joins the cluster, and yields each node's resources. Call it before Ray is imported."""
    os.environ.update(SETTINGS)
    if fleet.ray_address is None:
        nodes = _start(fleet)
    else:
        join(fleet.ray_address)
        nodes = list(living_nodes().values())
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
    os.environ.update(LOOPBACK_ONLY_ENV, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    from asyncllm.ops.host import usable_cores

    cores = usable_cores()
    # Ray uses this count only to place replicas, so overstating it lets there be more replicas than cores.
    wanted = fleet.max_size * (fleet.cpus_per_replica or fleet.actors_per_replica)
    start_head(num_cpus=max(cores, wanted), logging_level=logging.WARNING)
    return [node._replace(cpus=cores) for node in living_nodes().values()]
