import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.cli.conftest import command
from tests.replicas.conftest import CHUNK, ENDLESS, cached, document, is_running, serving, wait_for


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"file://{tmp_path_factory.mktemp('kv')}"


@pytest.fixture(scope="module")
def decode(cluster, model, store):
    flags = ["--replicas", 1, "--max-replicas", 2, "--target-ongoing-requests", 2, "--max-num-seqs", 1]
    flags += ["--kv-store", store, "--kv-role", "kv_consumer"]
    with serving(cluster.environment, model, *cluster.flags, *flags) as served:
        yield served


def test_a_prefill_pool_feeds_a_decode_pool_and_leaves_the_cluster_as_it_was(cluster, model, store, decode):
    prompt, actors = document("a") + " a question", sorted(cluster.ask("actors"))
    flags = ["--replicas", 1, "--kv-store", store, "--kv-role", "kv_producer"]
    with serving(cluster.environment, model, *cluster.flags, *flags) as prefill:
        assert len(cluster.ask("actors")) > len(actors)
        prefill.ask(prompt, max_tokens=1)
        wait_for(lambda: sum(prefill.metric("asyncllm_kv_store_chunks_total", outcome="stored").values()) == 2)
        loaded = decode.ask(prompt)
    computed = decode.ask(prompt, skip_reading_prefix_cache=True)
    assert (cached(loaded), cached(computed)) == ((0, 2 * CHUNK), (0, 0))
    assert loaded.json()["choices"] == computed.json()["choices"]
    assert prefill.process.returncode == 0
    wait_for(lambda: sorted(cluster.ask("actors")) == actors, timeout=20)


def test_a_replica_whose_engine_has_died_is_replaced(cluster, decode):
    (before,) = decode.running()
    process = decode.process_of(before)
    cluster.ask(f"close-engine {decode.http.base_url.port}")
    wait_for(lambda: not is_running(process), timeout=60)
    assert decode.ask("This waits for the next").headers["x-replica"] != before
    assert decode.http.get("/health").status_code == 200


def test_a_queue_adds_a_replica(decode):
    (first,) = decode.running()
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(decode.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": "a"}))
        assert decode.metric("vllm:num_requests_waiting")[first] == 4
        (second,) = wait_for(lambda: decode.running().keys() - {first})
        assert decode.ask("a").headers["x-replica"] == second


def test_a_replica_that_cannot_start_ends_the_command_with_its_reason(cluster, model):
    line = command("serve", model, "--port", 0, "--replicas", 1, *cluster.flags, "--kv-cache-memory-bytes", 1)
    result = subprocess.run(line, env=os.environ | cluster.environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: A replica failed to start: kv_cache_memory_bytes is 1,")


def test_replicas_run_at_the_commands_own_priority(decode):
    assert {decode.process_of(replica).nice() for replica in decode.running()} == {os.nice(0)}
