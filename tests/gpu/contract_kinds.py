"""What a whole tiny model of any kind must do on a GPU. A subclass gives it a `kind` fixture."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.worker import startup
from tests.cuda.kinds import errors_against_the_reference, replaying_drafts, write_kind
from tests.oracle import random_prompt, scored_tokens

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**26, "max_num_seqs": 16, "max_model_len": 400}
# A prompt that is scored never comes from a cache.
EXACT = ENGINE | {"exact": True, "dtype": "bfloat16", "prompts_scored": False}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 1, 16, 257, *range(20, 28)])]


def kinds(by_name):
    """The `kind` fixture for these."""
    return pytest.fixture(params=by_name)(lambda self, request: by_name[request.param])


def scores(outputs):
    return [*map(scored_tokens, outputs)]


class KindContract:
    @pytest.fixture
    def answer(self, tmp_path, kind):
        return write_kind(tmp_path, kind)

    @pytest.mark.parametrize("exact", [True, False])
    def test_it_answers_as_on_the_reference(self, answer, exact, monkeypatch):
        """In float16, which allows a tighter bound. Some families are refused that, but no tiny model overflows."""
        monkeypatch.setattr(startup, "choose_dtype", lambda *_: torch.float16)
        errors = errors_against_the_reference(answer, answer(PROMPTS, 8, **ENGINE, exact=exact))
        # Where two experts nearly tie, rounding may choose the other, which changes a position's logprobs by far more.
        assert np.quantile(errors, 0.95) < 0.06

    def test_the_same_bits_with_graphs_or_without_alone_or_chunked(self, answer):
        args = EXACT | {"prompts_scored": True}
        expected = scores(answer(PROMPTS, 16, **args, enforce_eager=True))
        assert scores(answer(PROMPTS, 16, **args)) == expected
        assert scores(answer(PROMPTS, 16, **args | {"max_num_seqs": 1, "max_num_batched_tokens": 50})) == expected

    def test_drafts_are_verified_from_graphs_with_the_bits_of_eager_decoding(self, answer):
        expected = answer(PROMPTS[:3], 40, **EXACT, enforce_eager=True, speculation=False)
        with replaying_drafts(expected):
            assert scores(answer(PROMPTS[:3], 40, **EXACT)) == scores(expected)

    def test_the_same_bits_preempted(self, answer, tmp_path):
        """The small pool admits several of these prompts at once, but has room for only one whole answer."""
        expected = scores(answer(PROMPTS[-4:], 80, **EXACT, enforce_eager=True))
        state = ModelSpec(ModelConfig.read(tmp_path / "model")).kv_layout(16, torch.bfloat16).state_blocks
        blocks = max(12, 5 + 3 * state)  # two prompts, their recurrent states and a snapshot
        small_pool = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": blocks, "speculation": False}
        with patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
            assert scores(answer(PROMPTS[-4:], 80, **EXACT | small_pool)) == expected
        assert preempt.called

    @pytest.mark.usefixtures("certain_hits")
    def test_the_same_bits_loaded_beside_running_steps(self, answer, tmp_path):
        store = {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 64}
        cold, warm = (answer(PROMPTS, 16, **EXACT, **store) for _ in range(2))
        assert scores(warm) == scores(cold)
        assert cold[0].num_cached_tokens == 0
        assert warm[0].num_cached_tokens >= len(PROMPTS[0]) - 32
