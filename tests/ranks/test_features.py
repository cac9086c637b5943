"""The features that rank 0 runs alone, or that change what is stored, beside other ranks."""

import asyncio
import re
import threading
from dataclasses import replace

import pytest
import torch

from asyncllm import AsyncLLM, SamplingParams, StructuredOutputsParams
from asyncllm.engine.offload.snapshot_race import SnapshotRace
from asyncllm.mocks import MockLmcacheServer
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import find_model
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.library import NativeKernels
from asyncllm.ops.rank_group import RankGroup
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.quantization import apply_flag
from tests.engine.helpers import GREEDY, SEEDED, bits, metric, run
from tests.engine.scheduling.test_draft_model import drafting
from tests.gguf_files import write_tiny_gguf
from tests.oracle import WHOLE_ROWS, run_together, scored_tokens
from tests.ranks.support import PROMPT, assert_stores_are_shared, objects, scored, through_store
from tests.tiny_models import write_tiny_llama

pytestmark = pytest.mark.usefixtures("threads", "certain_hits")


@pytest.mark.parametrize(
    ("name", "size", "args"),
    [
        ("llama", 2, {"kv_cache_dtype": "int8", "quantization": "int8"}),
        ("gemma4", 4, {"kv_cache_dtype": "fp8", "quantization": "fp8"}),
        ("deepseek_v3", 2, {"kv_cache_dtype": "int8", "quantization": "fp8"}),
        ("qwen3_5", 2, {"kv_cache_dtype": "int8", "kv_chunk_size": 16}),
        ("qwen3_next", 2, {"kv_chunk_size": 16, "quantization": "int8"}),
    ],
)
async def test_stores_are_shared_with_8_bits_and_small_pieces(written, name, size, args, tmp_path):
    await assert_stores_are_shared(written(name).folder, size, tmp_path, dtype="bfloat16", **args)


async def test_a_snapshot_for_which_the_pool_has_no_room_is_computed(written, tmp_path, monkeypatch):
    folder, args = written("qwen3_5").folder, {"kv_chunk_size": 96, "dtype": "bfloat16"}
    _, expected = await through_store(folder, 1, tmp_path, **args)
    monkeypatch.setattr(SnapshotRace, "_take", lambda race, count: race._give_up() if count else [])
    assert await through_store(folder, 2, tmp_path, **args) == (0, expected)


def test_ranks_that_repeat_kv_heads_still_take_only_their_share_of_a_state(written):
    spec = ModelSpec(ModelConfig.read(written("qwen3_5").folder))
    one, four = (spec.kv_layout(16, torch.bfloat16, ranks=size).of_rank() for size in (1, 4))
    assert four.block_bytes == one.block_bytes / 2
    assert 0 <= four.state_blocks * four.block_bytes - one.state_bytes / 4 < four.block_bytes


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
async def test_no_stale_bytes_of_a_buffer_are_stored(written, name, tmp_path, monkeypatch):
    def dirty(nbytes):
        return torch.full([nbytes], 7, dtype=torch.uint8)

    args = {"kv_cache_dtype": "int8", "dtype": "bfloat16"}
    await through_store(written(name).folder, 1, tmp_path / "one", **args)
    monkeypatch.setattr("asyncllm.ops.cpu.backend.allocate_huge", dirty)
    await through_store(written(name).folder, 2, tmp_path / "two", **args)
    assert objects(tmp_path / "two") == objects(tmp_path / "one")


async def test_a_step_is_not_complete_until_every_rank_has_written_its_kv(tiny_model, monkeypatch):
    """A step without logits has no later collective, and rank 0 would have its blocks copied too soon."""
    run_ops, submit, was_complete = NativeKernels.run, ThreadExecutor.submit, []

    def late(self, array, *counts):
        writes_last_layer = any(op.kind == "rope_write_kv" and op.words["layer"] == 1 for op in array.ops)
        if writes_last_layer and self is not llm._core._executor.runner.ops.kernels and not was_complete:
            was_complete.append(has_reported.wait(0.5))
        run_ops(self, array, *counts)

    def watched(self, inputs):
        step = submit(self, inputs)
        step.add_done_callback(lambda _: has_reported.set())
        return step

    has_reported = threading.Event()
    async with AsyncLLM(tiny_model, tensor_parallel_size=2, max_num_batched_tokens=64) as llm:
        monkeypatch.setattr(NativeKernels, "run", late)
        monkeypatch.setattr(ThreadExecutor, "submit", watched)
        await run(llm, PROMPT)
    assert was_complete == [False]


async def test_chunks_in_vllms_format_have_whole_heads_too(tiny_model):
    with MockLmcacheServer() as server:
        results = []
        for size in (2, 1):
            args = {"kv_store": server.url, "kv_share_with_vllm": True, "kv_chunk_size": 32}
            args["kv_hash_algorithm"] = "sha256_cbor"
            async with AsyncLLM(tiny_model, tensor_parallel_size=size, **args) as llm:
                results.append(await run(llm, PROMPT))
    assert [one.num_cached_tokens for one in results] == [0, 96]
    assert bits(results[0]) == bits(results[1])


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
async def test_gguf(kind, tmp_path):
    await assert_stores_are_shared(write_tiny_gguf(tmp_path / "model.gguf", kind), 4, tmp_path)


async def test_random_weights(tiny_model):
    assert await scored(tiny_model, 2, load_format="dummy") == await scored(tiny_model, 1, load_format="dummy")


async def test_a_draft_model_runs_on_rank_0_and_its_kv_is_stored(tiny_model, tmp_path):
    params, stored = replace(SEEDED, max_tokens=60), {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 32}
    async with AsyncLLM(tiny_model, speculation=False, quantization="int8") as llm:
        expected = bits(await run(llm, PROMPT, params))
    for size, cached in ((2, 0), (1, 96), (4, 96)):
        async with drafting(tiny_model, tiny_model, tensor_parallel_size=size, quantization="int8", **stored) as llm:
            output = await run(llm, PROMPT, params)
            drafted, accepted = (
                metric(llm, f"vllm:spec_decode_num_{one}_tokens_total") for one in ("draft", "accepted")
            )
        assert (output.num_cached_tokens, bits(output)) == (cached, expected)
        assert accepted > 0.5 * drafted > 10  # with wrong KV, next to no guess would be right


async def test_what_rank_0_samples_is_what_all_ranks_go_on_from(tiny_model):
    """The others know no seed, grammar, bias or penalty, so their own tokens would differ."""
    grammar = StructuredOutputsParams(regex=r"[a-f]{9}-\d{3}")
    requests = [
        SamplingParams(structured_outputs=grammar, seed=3, logprobs=1, max_tokens=20),
        replace(GREEDY, logit_bias={200: 100}),
        replace(SEEDED, repetition_penalty=1.5, n=2),
        SEEDED,
    ]
    results = []
    for size in (1, 2):
        async with AsyncLLM(tiny_model, tensor_parallel_size=size) as llm:
            together = await asyncio.gather(*(run(llm, PROMPT, params) for params in requests))
            results.append([*map(bits, [*together, await run(llm, PROMPT[:9], SEEDED)])])
    assert results[1] == results[0]
    assert re.fullmatch(grammar.regex, together[0].outputs[0].text)


def load(folder, ops, ranks, quantization=None):
    stored = find_model(folder)
    spec = ModelSpec(stored.read_config())
    source, kept_as = apply_flag(quantization, stored.open_weights(), spec, ops)
    loader = Loader(source, ops, 16, format_of=lambda _: kept_as.name, ranks=ranks)
    return Decoder(spec, loader), loader


@pytest.mark.parametrize(("width", "own_inputs"), [(512, 256), (768, 768)])
def test_quantized_rows_are_cut_only_between_blocks(width, own_inputs, tmp_path):
    folder, args = write_tiny_llama(tmp_path, intermediate_size=width), {"backend": "reference", "quantization": "int8"}
    model, _ = load(folder, ReferenceOps(torch.bfloat16), RankGroup(1, 2), "int8")
    assert model.layers[0].feed_forward.down.inputs == own_inputs
    one, two = (run_together(folder, [PROMPT], args | {"tensor_parallel_size": n}, **WHOLE_ROWS)[0] for n in (1, 2))
    for (_, expected), (_, logprob) in zip(scored_tokens(one), scored_tokens(two), strict=True):
        assert logprob.row == pytest.approx(expected.row, abs=0.02)  # the KV's bfloat16 may round the other way


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_each_rank_holds_its_share_of_a_real_model(real_model, quantization):
    def weight_bytes(ranks):
        ops = CpuOps(torch.bfloat16)
        try:
            return load(real_model, ops, ranks, quantization)[1].weight_bytes
        finally:
            ops.close()

    assert ModelSpec(ModelConfig.read(find_model(real_model).path)).rank_counts == [1, 3]
    assert weight_bytes(RankGroup(2, 3)) == pytest.approx(weight_bytes(RankGroup()) / 3, rel=0.01)
