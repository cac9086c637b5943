"""A whole tiny model of each kind, on a real GPU."""

import logging
from unittest.mock import patch

import numpy as np
import pytest

from asyncllm.engine.scheduling.scheduler import Scheduler
from tests.cuda.kinds import (
    HYBRID_KINDS,
    KINDS,
    errors_against_the_reference,
    replaying_drafts,
    write_embedder,
    write_kind,
)
from tests.oracle import random_prompt, scored_tokens

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**26, "max_num_seqs": 16, "max_model_len": 400}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 1, 16, 257, *range(20, 28)])]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("exact", [True, False])
def test_a_model_answers_as_on_the_reference(tmp_path, caplog, name, exact):
    answer = write_kind(tmp_path, KINDS[name])
    with caplog.at_level(logging.WARNING):
        errors = errors_against_the_reference(answer, answer(PROMPTS, 8, **ENGINE, exact=exact))
    assert "failed its check" not in caplog.text
    # Where two experts nearly tie, rounding may choose the other, which changes that position's logprobs by far more.
    assert np.quantile(errors, 0.95) < 0.06


@pytest.mark.parametrize("name", KINDS)
def test_the_same_bits_with_graphs_or_without_alone_or_chunked(tmp_path, name):
    answer = write_kind(tmp_path, KINDS[name])

    def scores(**engine_args):
        return [*map(scored_tokens, answer(PROMPTS, 16, **ENGINE | engine_args, exact=True, dtype="bfloat16"))]

    expected = scores(enforce_eager=True)
    assert scores() == expected
    assert scores(max_num_seqs=1, max_num_batched_tokens=50) == expected


@pytest.mark.parametrize("name", KINDS)
def test_drafts_are_verified_from_graphs_with_the_bits_of_eager_decoding(tmp_path, name):
    answer, args = write_kind(tmp_path, KINDS[name]), ENGINE | {"exact": True, "prompts_scored": False}
    expected = answer(PROMPTS[:3], 40, **args, enforce_eager=True, speculation=False)
    with replaying_drafts(expected):
        outputs = answer(PROMPTS[:3], 40, **args)
    assert [*map(scored_tokens, outputs)] == [*map(scored_tokens, expected)]


@pytest.mark.parametrize("name", HYBRID_KINDS)
def test_states_give_the_same_bits_preempted(tmp_path, name):
    """The small pool admits several of these prompts at once, but has room for only one whole answer."""
    answer = write_kind(tmp_path, KINDS[name])

    def scores(**engine_args):
        outputs = answer(PROMPTS[-4:], 80, prompts_scored=False, **ENGINE | engine_args, exact=True, dtype="bfloat16")
        return [*map(scored_tokens, outputs)]

    expected = scores(enforce_eager=True)
    with patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
        assert scores(kv_cache_memory_bytes=None, num_gpu_blocks_override=12) == expected
    assert preempt.called


@pytest.mark.usefixtures("certain_hits")
@pytest.mark.parametrize("name", HYBRID_KINDS)
def test_states_give_the_same_bits_loaded_beside_running_steps(tmp_path, name):
    answer = write_kind(tmp_path, KINDS[name])

    def run(**engine_args):
        return answer(PROMPTS, 16, prompts_scored=False, **ENGINE | engine_args, exact=True, dtype="bfloat16")

    expected = [*map(scored_tokens, run(enforce_eager=True))]
    store = {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 64}
    cold, warm = run(**store), run(**store)
    for outputs in (cold, warm):
        assert [*map(scored_tokens, outputs)] == expected
    assert (cold[0].num_cached_tokens, warm[0].num_cached_tokens) == (0, 272)


def test_an_encoder_embeds_as_on_the_reference_and_with_the_same_bits_in_any_batch(tmp_path, caplog):
    embed, expected = write_embedder(tmp_path, PROMPTS)
    with caplog.at_level(logging.WARNING):
        assert (embed(device="cuda") - expected).abs().max() < 0.002
    assert "failed its check" not in caplog.text
    assert embed(device="cuda", exact=True).equal(embed(device="cuda", exact=True, max_num_seqs=1, enforce_eager=True))
