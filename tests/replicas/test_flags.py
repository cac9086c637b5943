import os
from types import SimpleNamespace
from unittest import mock

import pytest

from asyncllm import StartupError
from asyncllm.ranks.ray_cluster import Resources
from asyncllm.replicas import cluster
from asyncllm.replicas.fleet import Fleet, memory_shares_on_node
from tests.cli.conftest import run
from tests.servers import free_ports

ADDRESS = "127.0.0.1:6379"  # never dialled


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas 2", "with its ray extra"),
        ("--max-replicas 2", "--max-replicas needs --replicas"),
        ("--target-ongoing-requests 3", "--target-ongoing-requests needs --replicas"),
        ("--replicas 3 --max-replicas 2", "at least --replicas (3), got 2"),
        ("--replicas 2 --ray-address auto", "HOST:PORT, got 'auto'"),
        ("--replicas 2 --allow-lora-updates", "use --lora-modules"),
        ("--replicas 2 --device cuda:1", "use --device cuda"),
        ("--replicas 2 -tp 2 --cpus-per-replica 3", "a multiple of --tensor-parallel-size (2), got 3"),
        (f"--ray-address {ADDRESS}", "--ray-address needs --replicas, or a --tensor-parallel-size above 1"),
        (f"--ray-address {ADDRESS} -tp 2 --distributed-executor-backend mp", "above 1 that runs on Ray"),
        (f"--ray-address {ADDRESS} -tp 2", "with its ray extra"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(flags, message):
    result = run("serve", "my_model", "--port", 0, *flags.split(), without=["ray", "torch"])
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


@pytest.mark.usefixtures("environment")
def test_a_cluster_that_is_not_there_is_named():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    result = run("serve", "my_model", "--port", 0, "--replicas", 1, "--ray-address", address)
    assert result.stderr.splitlines()[-1].startswith(f"error: Can't join the Ray cluster at {address}")


@pytest.mark.parametrize(
    ("fleet", "nodes", "device", "share"),
    [
        (Fleet(2), [(17, 0)], "auto", (8, 0)),
        (Fleet(2, max_replicas=4), [(16, 0)], "auto", (4, 0)),
        (Fleet(3), [(2, 0)], "auto", (1, 0)),
        (Fleet(2, cpus_per_replica=3), [(16, 0)], "auto", (3, 0)),
        (Fleet(2), [(16, 2)], "auto", (8, 1)),
        (Fleet(2), [(16, 2)], "cpu", (8, 0)),
        (Fleet(3, ray_address=ADDRESS), [(0, 0), (12, 0), (12, 0)], "auto", (6, 0)),
        (Fleet(4, ray_address=ADDRESS), [(64, 0), (16, 4)], "auto", (4, 1)),
        (Fleet(4, ray_address=ADDRESS), [(0, 0)], "cuda", (1, 1)),
        (Fleet(2, tensor_parallel_size=2), [(16, 0)], "auto", (4, 0)),
        (Fleet(2, tensor_parallel_size=2, cpus_per_replica=6), [(16, 4)], "auto", (3, 1)),
        (Fleet(2, tensor_parallel_size=2, distributed_executor_backend="mp"), [(16, 4)], "auto", (8, 2)),
        (Fleet(1, tensor_parallel_size=4, ray_address=ADDRESS), [(64, 0), (16, 2), (16, 2)], "auto", (8, 1)),
    ],
)
def test_cores_and_gpus_are_divided(fleet, nodes, device, share):
    assert fleet.resources_per_actor([Resources(*node) for node in nodes], device) == share


@pytest.mark.parametrize(
    ("cores", "threads", "actors", "most", "parts"),
    [(16, 4, 1, 8, 4), (16, 4, 1, 2, 2), (2, 4, 1, 2, 1), (16, 4, 2, 8, 2), (3, 1, 2, 8, 2)],
)
def test_a_nodes_memory_is_divided_among_the_replicas_that_fit(cores, threads, actors, most, parts):
    assert memory_shares_on_node(cores, threads, actors, most) == parts


def test_the_commands_own_cluster_has_room_for_more_ranks_than_cores(monkeypatch):
    monkeypatch.setattr(cluster, "living_nodes", dict)
    with mock.patch.dict(os.environ, ASYNCLLM_NUM_THREADS="2"), mock.patch.object(cluster, "start_head") as start_head:
        cluster._start(Fleet(3, tensor_parallel_size=4))
    assert start_head.call_args.kwargs["num_cpus"] == 12


def test_replicas_do_not_share_a_gpu():
    with pytest.raises(StartupError, match="3 replicas need a GPU each, and this machine has 2"):
        Fleet(1, max_replicas=3).resources_per_actor([Resources(16, 2)], "auto")
    with pytest.raises(StartupError, match=r"need 4 GPUs each, and this machine has 6: use --tensor-\S+ 1 or 2$"):
        Fleet(2, tensor_parallel_size=4).resources_per_actor([Resources(16, 6)], "auto", [1, 2, 4])


def test_replicas_wait_for_a_cluster_to_grow_and_say_so(caplog):
    Fleet(2, tensor_parallel_size=4, ray_address=ADDRESS).resources_per_actor([Resources(16, 6)], "auto")
    assert "room for 1 of the 2 replicas" in caplog.text


@pytest.mark.usefixtures("environment")
@pytest.mark.parametrize(
    ("resource", "each", "free", "remedy"),
    [
        ("CPU", 4, 15, "set ASYNCLLM_NUM_THREADS=3"),
        ("CPU", 4, 3, "use 1 or 2, with ASYNCLLM_NUM_THREADS=1"),
        ("GPU", 1, 3, "use 1 or 2"),
        ("GPU", 1, 0, "free some"),
        ("GPU", 1, 4, "free some"),  # but none on this node
    ],
)
def test_a_busy_cluster_is_refused_with_what_would_fit(monkeypatch, resource, each, free, remedy):
    from asyncllm.ranks.ray_group import wait_for_group

    monkeypatch.setattr("ray.available_resources", lambda: {resource: free})
    group = SimpleNamespace(wait=lambda _: False, bundle_specs=[{resource: each}], bundle_count=4)
    with pytest.raises(StartupError, match=f"are free in all: {remedy}$"):
        wait_for_group(group, [1, 2, 4])
