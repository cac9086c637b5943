"""The placement group of an engine's ranks. It has a bundle for each, and the first stands for the leader's device."""

from collections.abc import Sequence

import ray
from ray.util.placement_group import PlacementGroup

from asyncllm.ops.host import usable_cores
from asyncllm.ranks.launcher import describe_sizes_up_to
from asyncllm.ranks.ray_cluster import Resources, gpus_per_rank, living_nodes, most_cpus
from asyncllm.types.errors import StartupError

FREE_SECONDS = 10  # how long others may take to give devices back, such as an engine that has just ended


def request_group(size: int, device: str, allowed_sizes: Sequence[int]) -> PlacementGroup:
    """Each rank gets a GPU, or the most cores that leave room for all."""
    by_id, here = living_nodes(), _this_node()
    nodes = list(by_id.values())
    gpus = gpus_per_rank(nodes, device)
    share, kind = (Resources(0, 1), "GPUs") if gpus else (Resources(1, 0), "cores")
    if not share.count_that_fit([by_id[here]]):
        raise StartupError(
            f"rank 0 is this process, and Ray has no {kind} on its node: start it on a node that has some, or let "
            "Ray place it, with --replicas 1"
        )
    if (room := share.count_that_fit(nodes)) < size:
        raise StartupError(
            f"tensor_parallel_size is {size}, but the Ray cluster's {kind} number {room}: "
            f"use {describe_sizes_up_to(room, allowed_sizes)}, or add nodes"
        )
    if not gpus:  # every rank waits for the slowest, so none gets more cores than the leader can use
        share = Resources(min(most_cpus(nodes, size, 0), by_id[here].cpus, usable_cores()), 0)
    places = [{"ray.io/node-id": here}] + [{}] * (size - 1)
    group: PlacementGroup = ray.util.placement_group([share.bundle()] * size, "PACK", bundle_label_selector=places)
    return group


def wait_for_group(group: PlacementGroup, allowed_sizes: Sequence[int]) -> None:
    if group.wait(FREE_SECONDS):
        return
    ((resource, each),) = group.bundle_specs[0].items()
    free, size = int(ray.available_resources().get(resource, 0)), group.bundle_count
    raise StartupError(
        f"tensor_parallel_size is {size}, but the Ray cluster is busy. Each rank needs {each:g} {resource}, the first "
        f"on this node, and {free} are free in all: {_remedy(resource, int(each), free, size, allowed_sizes)}"
    )


def _remedy(resource: str, each: int, free: int, size: int, allowed_sizes: Sequence[int]) -> str:
    """On the CPU, fewer ranks would just ask for more cores each, so the number of threads has to be set too."""
    if not 0 < free < each * size:
        return "free some"
    if free >= size:
        return f"set ASYNCLLM_NUM_THREADS={free // size}"
    smaller = f"use {describe_sizes_up_to(free, allowed_sizes)}"
    return smaller if resource == "GPU" else f"{smaller}, with ASYNCLLM_NUM_THREADS=1"


def check_given_group(group: PlacementGroup, size: int, device: str, allowed_sizes: Sequence[int]) -> None:
    """For the group that this process runs in, such as a replica's."""
    bundles = group.bundle_specs
    if len(bundles) < size:
        raise StartupError(
            f"tensor_parallel_size is {size}, but the bundles of this process's placement group number {len(bundles)}: "
            f"use {describe_sizes_up_to(len(bundles), allowed_sizes)}, or give it a bundle for each rank"
        )
    if uses_gpus(group, device) and not all(bundle.get("GPU", 0) >= 1 for bundle in bundles[:size]):
        raise StartupError(f"each of the first {size} bundles of this process's placement group needs a whole GPU")
    if _nodes_of(group)[0] != _this_node():
        raise StartupError("rank 0 is this process, so it must run in the first bundle of its placement group")


def uses_gpus(group: PlacementGroup, device: str) -> bool:
    return device == "cuda" or (device == "auto" and any(bundle.get("GPU") for bundle in group.bundle_specs))


def bundles_on_this_node() -> int:
    """Of the group that this process runs in, or 1 if there is none."""
    group = ray.util.get_current_placement_group()
    return _nodes_of(group).count(_this_node()) if group else 1


def _nodes_of(group: PlacementGroup) -> list[str]:
    return [node for _, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items())]


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()
