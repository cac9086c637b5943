"""A whole tiny model of each kind, on the host runtime."""

import logging
import shutil

import pytest

from asyncllm.engine import build_ranks
from asyncllm.ops.cuda import backend
from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from asyncllm.ops.host import Memory
from asyncllm.ops.profile import GPU_PROFILE
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest import check
from asyncllm.worker.memory import DEVICE_RESERVE_BYTES
from tests.cuda.host import HostRuntime
from tests.cuda.kinds import KINDS, errors_against_the_reference, replaying_drafts, write_embedder, write_kind
from tests.oracle import random_prompt, scored_tokens

ENGINE = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32, "num_gpu_blocks_override": 12}
MAX_ERROR = 0.06  # twice what the reference itself loses with float16 activations


def answer_on(ops, answer, prompts, max_tokens, **engine_args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build_ranks, "select_ops", lambda *_, **__: ops)
        return answer(prompts, max_tokens, **ENGINE | engine_args)


@pytest.mark.usefixtures("no_checks")
@pytest.mark.parametrize("name", KINDS)
def test_a_model_answers_from_graphs_as_on_the_reference(make_ops, tmp_path, name):
    """The long prompt leaves its first block behind the window, and a decoding step has both sequences."""
    ops, answer = make_ops(), write_kind(tmp_path, KINDS[name])
    long = 21 if "sliding_window" in KINDS[name].case.config else 5
    outputs = answer_on(ops, answer, [random_prompt(0, long), random_prompt(1, 2)], 3)
    assert ops.runtime.counts["replays"]
    assert not ops.runtime.counts["allocations in a capture"]
    assert errors_against_the_reference(answer, outputs).max() < MAX_ERROR


@pytest.mark.usefixtures("no_checks")
@pytest.mark.parametrize("name", ["experts, with an adapter", "windows with sinks", "Gated DeltaNet, with experts"])
def test_drafts_are_verified_from_graphs_with_the_bits_of_eager_decoding(make_ops, tmp_path, name):
    answer, prompts = write_kind(tmp_path, KINDS[name]), [random_prompt(0, 3), random_prompt(1, 1)]
    args = {"prompts_scored": False, "max_num_batched_tokens": 6, "num_gpu_blocks_override": 32}
    expected = answer_on(make_ops(graphs=False), answer, prompts, 5, speculation=False, **args)
    with replaying_drafts(expected):
        outputs = answer_on(make_ops(), answer, prompts, 5, **args)
    assert [*map(scored_tokens, outputs)] == [*map(scored_tokens, expected)]


@pytest.mark.usefixtures("certain_hits", "no_checks")
def test_a_state_from_a_store_gives_the_bits_of_one_that_was_computed(make_ops, tmp_path):
    """A new pool is all NaN, so the second engine would show any page that it has not loaded."""
    answer = write_kind(tmp_path, KINDS["short convolutions"])
    args = {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 16, "max_model_len": 48}
    args |= {"max_num_batched_tokens": 16}
    (cold,), (warm,) = (
        answer_on(make_ops(graphs=False), answer, [random_prompt(0, 34)], 2, prompts_scored=False, **args)
        for _ in range(2)
    )
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (16, scored_tokens(cold))


@pytest.mark.usefixtures("no_checks")
def test_an_encoder_embeds_from_graphs_and_eagerly_as_on_the_reference(make_ops, tmp_path, monkeypatch):
    embed, expected = write_embedder(tmp_path, [random_prompt(length, length) for length in (3, 2, 7)])
    results = []
    for ops in (graphs := make_ops(), make_ops(graphs=False)):
        monkeypatch.setattr(build_ranks, "select_ops", lambda *_, ops=ops, **__: ops)
        results.append(embed(max_num_seqs=2, max_num_batched_tokens=8, max_model_len=8))
    assert graphs.runtime.counts["replays"]
    assert (results[0] - expected).abs().max() < 0.002
    assert results[0].equal(results[1])


def test_the_step_that_sizes_a_hybrids_pool_fits_in_one_block(tmp_path, monkeypatch):
    """Only a GPU runs that step, so the reference poses as one. Unlike the kernels, it checks every index."""
    answer, prompts = write_kind(tmp_path, KINDS["Gated DeltaNet, with experts"]), [random_prompt(0, 2)]
    args = {"prompts_scored": False, "backend": "reference", "device": "cpu", **ENGINE}
    (expected,) = answer(prompts, 2, **args)
    total = DEVICE_RESERVE_BYTES + 2**17
    monkeypatch.setattr(ReferenceOps, "profile", lambda *_: GPU_PROFILE)
    monkeypatch.setattr(ReferenceOps, "memory", lambda *_, **__: Memory(total, total))
    (sized,) = answer(prompts, 2, **args | {"num_gpu_blocks_override": None, "gpu_memory_utilization": 1.0})
    assert sized.outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_wrong_kernel_for_experts_is_replaced_at_start(make_ops, tmp_path, monkeypatch, caplog):
    source = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels") / "experts.cu"
    source.write_text(source.read_text().replace("expf(logit - largest)", "expf(largest - logit)"))
    monkeypatch.setattr(backend, "failing_ops", lambda *_: [])
    monkeypatch.setattr(check, "BATCHES", [[(3, 2)]])
    monkeypatch.setattr(check, "STACK_ROWS", [2])
    ops = make_ops(runtime=HostRuntime(source.parent), exact=False)
    answer = write_kind(tmp_path, KINDS["quantized experts"]._replace(engine_args=()))
    with caplog.at_level(logging.WARNING):
        outputs = answer_on(ops, answer, [random_prompt(0, 2)], 1, max_num_batched_tokens=2)
    assert ops.replaced_kernels == ["route"]
    assert "route failed its check (relative error" in caplog.text
    assert errors_against_the_reference(answer, outputs).max() < MAX_ERROR
