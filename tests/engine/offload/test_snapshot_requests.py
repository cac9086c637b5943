"""Each kind of request on a hybrid model with a store gives the bits of one that runs alone with no cache."""

import asyncio
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from asyncllm import StructuredOutputsParams
from asyncllm.engine.request_tracker import GuideTable
from asyncllm.engine.scheduling.sequence import Sequence
from tests.engine.helpers import GREEDY, SEEDED, bits, chunks, random_prompt, run, run_all, until_idle
from tests.engine.offload.hybrids import checked_run, start
from tests.engine.scheduling.test_speculation import drafts, foretell
from tests.engine.test_encode import encode

pytestmark = pytest.mark.usefixtures("certain_hits")

PROMPT, SNAPSHOT = random_prompt(160), 144
ALONE = {"kv_store": None, "enable_prefix_caching": False, "speculation": False, "max_num_seqs": 1}


@pytest.fixture(params=["qwen3_5", "lfm2"])
def engine(hybrids, request, tmp_path):
    usual = {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 64}
    return lambda **args: start(hybrids[request.param], **usual | args)


def state_blocks(llm):
    return llm._core._executor.runner.kv.layout.state_blocks


async def test_a_preempted_answer_resumes_from_the_store(engine, monkeypatch):
    """Both are let in, with room for one more state. Their answers then outgrow that."""
    prompts, params = [random_prompt(length, length) for length in (70, 41)], replace(GREEDY, max_tokens=170)
    async with engine(speculation=False) as llm:
        expected, size = await run_all(llm, prompts, params), state_blocks(llm)
    resumed, skip_loaded = [], Sequence.skip_loaded
    monkeypatch.setattr(
        Sequence, "skip_loaded", lambda one, *args: (resumed.append(one.preemptions), skip_loaded(one, *args))
    )
    blocks = max(3 * size + 8, size + 16)
    async with engine(num_gpu_blocks_override=blocks, enable_prefix_caching=False) as llm:
        assert [*map(bits, await run_all(llm, prompts, params))] == [*map(bits, expected)]
        await until_idle(llm)
    assert max(resumed) > 0


async def test_rejected_drafts_leave_no_trace_in_an_answer_or_its_stored_snapshot(engine):
    params = replace(GREEDY, max_tokens=90)
    async with engine(**ALONE) as llm:
        alone = await run(llm, PROMPT, params)
    async with engine() as llm:
        foretell(llm, [alone])
        assert bits(await run(llm, PROMPT, params)) == bits(alone)
        drafted, accepted = drafts(llm)
        assert drafted > accepted > 0
    async with engine() as llm:
        assert (await checked_run(llm, PROMPT + alone.outputs[0].token_ids)).num_cached_tokens == 240


async def test_several_answers_share_one_loaded_snapshot(engine):
    params = replace(SEEDED, n=4)
    async with engine(**ALONE) as llm:
        alone = await run(llm, PROMPT, params)
    assert len({tuple(answer.token_ids) for answer in alone.outputs}) == 4
    for cached in 0, SNAPSHOT:
        async with engine() as llm:
            result = await run(llm, PROMPT, params)
            assert (bits(result), result.num_cached_tokens) == (bits(alone), cached)
            pieces = llm._engine.offload.layout.pieces(llm._engine.offload.grid, keeps_tails=True)
            assert chunks(llm, "loaded") == (3 + len(pieces) if cached else 0)


async def test_prompt_logprobs_load_nothing_but_leave_a_snapshot(engine):
    params = replace(GREEDY, prompt_logprobs=2)
    async with engine(**ALONE) as llm:
        alone = await run(llm, PROMPT, params)
    for _ in range(2):
        async with engine(max_num_batched_tokens=23) as llm:
            result = await run(llm, PROMPT, params)
        assert (bits(result), result.prompt_logprobs, result.num_cached_tokens) == (
            bits(alone),
            alone.prompt_logprobs,
            0,
        )
    async with engine() as llm:
        assert (await checked_run(llm, PROMPT)).num_cached_tokens == SNAPSHOT


async def test_embeddings(engine):
    kinds = ["LAST", "MEAN"]
    async with engine(**ALONE) as llm:
        alone = [(await encode(llm, PROMPT, pooling_type=kind)).outputs.data for kind in kinds]
    for cached in 0, SNAPSHOT:
        async with engine(max_num_batched_tokens=23) as llm:
            results = await asyncio.gather(*(encode(llm, PROMPT, pooling_type=kind) for kind in kinds))
        assert [result.num_cached_tokens for result in results] == [cached, 0]
        assert all(torch.equal(result.outputs.data, one) for result, one in zip(results, alone, strict=True))


async def test_a_row_whose_mask_is_late_runs_again_from_the_state_before_it(engine, monkeypatch):
    params = replace(SEEDED, max_tokens=34, structured_outputs=StructuredOutputsParams(regex="[a-z]{60}"))
    async with engine(kv_store=None) as llm:
        expected = await run(llm, PROMPT, params)
    is_late, mask = cycle([True, True, False]), GuideTable.mask
    monkeypatch.setattr(GuideTable, "mask", lambda *args: [] if next(is_late) else mask(*args))
    async with engine() as llm:
        for source in "computed", "loaded":
            result = await run(llm, PROMPT, params)
            assert (bits(result), result.num_cached_tokens) == (bits(expected), SNAPSHOT if source == "loaded" else 0)
            await until_idle(llm)
            await llm.reset_prefix_cache()
            foretell(llm, [expected])
        assert drafts(llm)[0]
        llm._core.scheduler._drafter = None
        assert (await checked_run(llm, PROMPT + expected.outputs[0].token_ids)).num_cached_tokens == 192
