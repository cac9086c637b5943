"""Graphs, the check at start and the whole engine, on the host runtime."""

import gc
import logging
import shutil
from unittest.mock import Mock, call

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.ops.cuda.driver import DriverRuntime
from asyncllm.ops.cuda.graphs import GraphProgram
from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.pool import DevicePool
from asyncllm.ops.program import EagerProgram
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.trials import OP_NAMES
from tests.cuda.host import HostRuntime
from tests.ops.steps import Model, assert_same_bits
from tests.oracle import load_transformers, random_prompt, run_together, scored_tokens, transformers_logprobs
from tests.tiny_models import write_tiny_llama

ENGINE = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64, "num_gpu_blocks_override": 8}


def small_model(ops):
    model = Model(ops, [5, 5, 5], heads=1, kv_heads=1)
    model.buffer.limits = model.limits._replace(sequences=4)
    return model


def capture(model):
    return GraphProgram(model.ops.runtime, model.ops.pool, model.ops.dtype, model.forward, model.buffer)


def test_a_padded_replay_equals_an_eager_step_and_writes_no_other_kv(make_ops):
    def run(start):
        model = small_model(make_ops())
        program = start(model)
        program.run([model.span(own, 0, 1 + own) for own in range(3)])
        allocations = model.ops.runtime.counts["allocations"]
        program.run([model.span(own, 1 + own, 2 + own) for own in range(3)])
        assert model.ops.runtime.counts["allocations"] == allocations
        return model.logits[:3], model.read(), model.ops.runtime.counts["replays"]

    *eager, _ = run(lambda model: EagerProgram(model.ops.pool, model.ops.dtype, model.forward, model.buffer))
    *replayed, replays = run(capture)
    assert replays == 1
    for pair in zip(replayed, eager, strict=True):
        assert_same_bits(*pair)


def allocations_in_captures(ops):
    """Under this cap the warm-up leaves nothing in the pool, so only pre-growing can supply the capture."""
    ops.pool = DevicePool(ops.runtime.allocate_device, cap_bytes=1)
    capture(small_model(ops)).close()
    return ops.runtime.counts["allocations in a capture"]


def test_a_capture_makes_no_driver_call_thanks_to_pre_growing(make_ops, monkeypatch):
    assert allocations_in_captures(make_ops()) == 0
    monkeypatch.setattr(DevicePool, "pre_grow", lambda self, demand: 0)
    assert allocations_in_captures(make_ops()) > 0


def test_no_garbage_is_collected_in_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock())
    collecting = []
    object.__new__(DriverRuntime).capture(lambda: collecting.append(gc.isenabled()))
    assert (collecting, gc.isenabled()) == ([False], True)


def test_buckets_share_one_set_of_scratch_until_they_are_closed(make_ops):
    ops = make_ops()
    program = capture(small_model(ops))
    assert ops.pool.stats()[2:] == (0, 0, 7)
    program.close()
    assert ops.pool.stats().live_blocks == 0


@pytest.mark.usefixtures("certain_hits", "no_checks")
def test_a_tiny_model_generates_the_right_tokens_and_offloads(make_ops, tmp_path, monkeypatch):
    runtime, folder = (
        HostRuntime(),
        write_tiny_llama(tmp_path, dtype=torch.float16, num_attention_heads=2, num_key_value_heads=1),
    )
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: make_ops(runtime=runtime))
    prompts = [random_prompt(seed, length) for seed, length in enumerate([21, 3, 1])]
    engine_args = ENGINE | {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 16}
    outputs, reference = run_together(folder, prompts, engine_args, max_tokens=5), load_transformers(folder)
    assert runtime.counts["replays"]
    (warm,) = run_together(folder, prompts[:1], engine_args, max_tokens=5)
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (16, scored_tokens(outputs[0]))
    for output in outputs:
        best = transformers_logprobs(reference, output).max(-1)
        assert [token for token, _ in scored_tokens(output)] == best.indices.tolist()
        assert [logprob for _, logprob in scored_tokens(output)] == pytest.approx(best.values.tolist(), abs=0.01)


def test_a_wrong_kernel_is_replaced_with_a_warning_and_a_metric(make_ops, tmp_path, monkeypatch, caplog):
    kernels = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels")
    (kernels / "rows.cu").write_text((kernels / "rows.cu").read_text().replace("__expf(-gate", "__expf(gate"))
    (kernels / "lora.cu").write_text("does not compile")
    layout = KVLayout(2, 1, 64, 16, torch.float16)
    monkeypatch.setattr("asyncllm.ops.selftest.check.BATCHES", [[(3, 2)]])
    with pytest.raises(UnsupportedError, match=r"activate failed its check.*--exact"):
        make_ops(runtime=HostRuntime(kernels)).prepare(layout, heads=1)

    ops = make_ops(runtime=HostRuntime(kernels), exact=False)
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: ops)
    with caplog.at_level(logging.WARNING):
        llm = AsyncLLM(str(write_tiny_llama(tmp_path, dtype=torch.float16)), **ENGINE)
    try:
        assert ops.replaced_kernels == ["activate", "lora_shrink", "lora_lookup", "lora_expand"]
        assert "activate failed its check (relative error" in caplog.text
        (metric,) = (one for one in llm.registry.collect() if one.name == "asyncllm_replaced_kernels")
        assert metric.samples[0].value == 4
        out = torch.empty(1, 8, dtype=ops.dtype)
        ops.activate(torch.ones(1, 16, dtype=ops.dtype), out)
        assert out[0].tolist() == pytest.approx([0.731] * 8, abs=1e-3)
    finally:
        llm.shutdown()


@pytest.mark.parametrize("name", ["scatter_kv", "scatter_pages"])
def test_a_load_by_the_reference_has_landed_when_it_returns(make_ops, monkeypatch, name):
    ops, events = make_ops(exact=False), Mock()
    monkeypatch.setattr("asyncllm.ops.cuda.backend.failing_ops", lambda *_: [(name, "a fault")])
    monkeypatch.setattr(ReferenceOps, name, events.load)
    monkeypatch.setattr(ops.runtime, "fence", events.fence)
    ops.prepare(KVLayout(1, 1, 64, 16, ops.dtype), heads=1)
    getattr(ops, name)("pool", [0], "chunk")
    assert events.mock_calls == [call.load("pool", [0], "chunk"), call.fence(), call.fence().synchronize()]


def test_no_op_is_left_to_the_reference_unless_its_kernel_fails(make_ops):
    ops = make_ops()
    assert {getattr(ops, name).__module__ for name in OP_NAMES} == {"asyncllm.ops.cuda.backend"}


def test_shapes_that_the_kernels_cannot_serve_are_refused(make_ops):
    with pytest.raises(UnsupportedError, match=r"head size 40.*--backend reference"):
        make_ops().prepare(KVLayout(1, 1, 40, 16, torch.float16), heads=1)
    with pytest.raises(UnsupportedError, match=r"head size 528.*up to 512"):
        make_ops().prepare(KVLayout(1, 1, 528, 16, torch.float16), heads=1)
    with pytest.raises(UnsupportedError, match="width of 60"):
        make_ops().new_matrix(8, 60)
    with pytest.raises(UnsupportedError, match="cuda back end has no kernels for int8"):
        make_ops().new_matrix(8, 64, "int8")
    with pytest.raises(UnsupportedError, match="bfloat16 or float16"):
        make_ops(torch.float32)


def test_an_old_gpu_is_refused(monkeypatch):
    from types import SimpleNamespace

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, minor=5))
    with pytest.raises(UnsupportedError, match=r"T4 is sm_75.*sm_80"):
        DriverRuntime(torch.device("cuda", 0))
