"""Tensor parallelism on Ray: in a replica, and in one engine on a user's cluster."""

import asyncio
import json
import sys
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest

from asyncllm import LLM, SamplingParams, StartupError
from asyncllm.cli.launch import launch
from asyncllm.ranks.ray_cluster import find_cluster
from tests.cli.conftest import invoke, restored_log_level  # noqa: F401
from tests.replicas.conftest import (
    CHUNK,
    Script,
    assert_only_on_loopback,
    cached,
    document,
    is_running,
    serving,
    start_script,
    wait_for,
)
from tests.replicas.on_cluster.conftest import GPUS

PROMPT = document("a") + " a question"
HERE = "127.0.0.1"


@pytest.fixture(scope="module")
def one_rank(model):
    """Its answer to PROMPT."""
    with LLM(str(model), kv_cache_memory_bytes=2**26) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
        answer = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]
    return list(answer.token_ids), [
        one[token].logprob for token, one in zip(answer.token_ids, answer.logprobs, strict=True)
    ]


def answer_of(response):
    (choice,) = response.json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def followers_under(process):
    def is_follower(one):
        with suppress(psutil.NoSuchProcess):
            return "".join(one.cmdline()).startswith("ray::FollowerActor")

    return list(filter(is_follower, psutil.Process(process.pid).children(recursive=True)))


def test_a_replica_whose_second_rank_is_killed_is_replaced_and_returns_warm(cluster, model, one_rank, tmp_path):
    flags = ["--replicas", 1, "--tensor-parallel-size", 2, "--kv-store", f"file://{tmp_path}"]
    with serving(cluster.environment, model, *cluster.joining, *flags) as served:
        computed = served.store(PROMPT, return_token_ids=True)
        leader, (follower,) = served.process_of(computed.headers["x-replica"]), followers_under(cluster.process)
        wait_for(lambda: f"Rank 1 is process {follower.pid} at {HERE}" in served.log, timeout=20)
        assert_only_on_loopback([leader, follower])
        follower.kill()
        wait_for(lambda: not is_running(leader), timeout=60)
        loaded = served.ask(PROMPT, return_token_ids=True)
        (second_follower,) = followers_under(cluster.process)
        family = [served.process_of(loaded.headers["x-replica"]), second_follower]
        assert cluster.ask("groups") == 1
    assert served.process.returncode == 0
    assert loaded.headers["x-replica"] != computed.headers["x-replica"]
    assert (cached(computed), cached(loaded)) == ((0, 0), (0, 2 * CHUNK))
    assert answer_of(computed) == answer_of(loaded) == one_rank
    wait_for(lambda: not cluster.ask("groups") and not any(map(is_running, family)), timeout=20)


@pytest.mark.usefixtures("environment")
async def test_a_replica_goes_even_if_its_engine_cannot_close(monkeypatch):
    from asyncllm.replicas import replica

    monkeypatch.setattr(replica, "CLOSE_SECONDS", 0.01)
    stuck = SimpleNamespace(_reporting=nullcontext(), close=asyncio.Event().wait)
    leaving = asyncio.create_task(replica.Replica.__del__(stuck))
    done, _ = await asyncio.wait([leaving], timeout=20)
    leaving.cancel()
    assert done == {leaving}


def test_a_size_that_does_not_divide_the_model_is_refused_before_ray_starts(model, invoke, monkeypatch):  # noqa: F811
    monkeypatch.setattr("asyncllm.cli.launch.connect", lambda fleet: pytest.fail("it went on to Ray"))
    _, plan = invoke(f"{model} --port 0 --replicas 2 -tp 3")
    with pytest.raises(StartupError, match=r"tensor_parallel_size is 3, which does not divide .*: use 1 or 2 or 4"):
        launch(plan)


class TestWithoutACluster:
    @pytest.fixture(autouse=True)
    def _none_to_find(self, monkeypatch, tmp_path):
        monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))

    def test_the_ranks_run_on_this_machine(self, model, caplog, monkeypatch):
        monkeypatch.setattr("asyncllm.ranks.local.LocalLauncher.start", lambda _: sys.exit("local"))
        with pytest.raises(SystemExit, match="local"):
            LLM(str(model), tensor_parallel_size=2, distributed_executor_backend="ray")
        assert "There is no Ray cluster" in caplog.text

    def test_a_missing_ray_is_named(self, model, monkeypatch):
        monkeypatch.setitem(sys.modules, "ray", None)
        with pytest.raises(StartupError, match="distributed_executor_backend ray needs Ray: install asyncllm with"):
            LLM(str(model), tensor_parallel_size=2, distributed_executor_backend="ray")

    def test_the_address_of_a_remote_client_is_refused(self, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", f"ray://{HERE}:10001")
        with pytest.raises(StartupError, match="RAY_ADDRESS must be the head node's HOST:PORT"):
            find_cluster()


@pytest.fixture(scope="module")
def program(cluster):
    with start_script("ranks_script", cluster.environment | {"RAY_ADDRESS": cluster.address}) as process:
        yield Script(process)


@pytest.fixture
def call(cluster, program):
    def call(*words):
        return program.ask(json.dumps(words))

    yield call
    call("release")
    wait_for(lambda: not cluster.ask("groups") and not followers_under(cluster.process), timeout=30)


def test_an_engine_gives_one_ranks_tokens_and_ends_even_a_stopped_follower(cluster, call, model, one_rank):
    assert call("generate", str(model), PROMPT) == {"tokens": one_rank[0], "has_own_handler": True}
    (follower,) = followers_under(cluster.process)
    assert cluster.ask("groups") == 1
    follower.suspend()
    call("release")
    wait_for(lambda: not cluster.ask("groups"), timeout=20)
    wait_for(lambda: not is_running(follower), timeout=30)


def test_a_killed_server_leaves_nothing_even_if_its_follower_is_stopped(cluster, model, one_rank):
    with serving(cluster.environment, model, "-tp", 2, *cluster.joining) as served:
        assert answer_of(served.ask(PROMPT, return_token_ids=True)) == one_rank
        (follower,) = followers_under(cluster.process)
        follower.suspend()
        served.process.kill()
    wait_for(lambda: not cluster.ask("groups"), timeout=20)
    wait_for(lambda: not is_running(follower), timeout=30)


def test_what_the_cluster_lacks_is_refused_with_the_sizes_that_fit(cluster, call):
    assert call("place", 4, "cpu").endswith("the Ray cluster's cores number 3: use 1 or 2, or add nodes")
    assert call("place", 4, "auto").endswith("the Ray cluster's GPUs number 3: use 1 or 2, or add nodes")
    assert "device must be auto, cpu or cuda, not 'cuda:1'" in call("place", 2, "cuda:1")
    assert cluster.ask("groups") == 0


def test_ranks_on_the_cpu_keep_to_their_parts_of_a_node_and_keep_others_out(cluster, call):
    placements, variables, cut_off_ms = call("start", "cpu", "3", "ASYNCLLM_NUM_THREADS", "ASYNCLLM_NUM_ENGINES")
    assert (placements, variables) == ([["cpu", 1, 2, HERE]] * 2, ["1", "3"])
    assert cut_off_ms == 30_000
    assert "the Ray cluster is busy. Each rank needs 1 CPU" in call("place_without_patience", 2, "cpu")
    assert cluster.ask("groups") == 1


def test_each_rank_has_a_gpu_of_its_own_and_sees_the_others(call):
    placements, variables, _ = call("start", "auto", "1", "CUDA_VISIBLE_DEVICES")
    assert_on_two_gpus(placements)
    assert variables == [GPUS]


def assert_on_two_gpus(placements):
    assert len({device for device, *_ in placements} & {"cuda:0", "cuda:1", "cuda:2"}) == 2
    assert [rest for _, *rest in placements] == [[None, 1, HERE]] * 2


def test_the_group_that_a_process_runs_in_is_used(cluster, call):
    (refusal, _), (placements, visible) = call("place_in_a_replicas_group", [4, "auto"], [2, "auto"])
    assert "placement group number 2: use 1 or 2, or" in refusal
    assert_on_two_gpus(placements)
    (follower,) = followers_under(cluster.process)
    call("release_in_the_group")
    wait_for(lambda: not is_running(follower), timeout=30)
    assert (visible, cluster.ask("groups")) == (GPUS, 1)


def test_a_follower_that_dies_at_the_start_is_reported(call):
    assert call("start_with_a_dead_follower").startswith("a rank has failed to start on Ray: ")
