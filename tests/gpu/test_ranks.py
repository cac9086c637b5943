"""Two ranks: over NCCL, with graphs, if there are two GPUs; and otherwise on one GPU, over gloo and without graphs."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch

from asyncllm.engine.tuning import Tuning
from asyncllm.ops.batch import BatchBuffer
from asyncllm.types.errors import EngineDeadError
from tests.adapters import run_mixed
from tests.architectures.adapters import write_adapter
from tests.architectures.harness import Case, write_case
from tests.cuda.kinds import KINDS_FOR_RANKS, errors_against_the_reference, write_kind
from tests.engine.helpers import ENDLESS, outputs
from tests.gpu.contract_kinds import ENGINE, EXACT, PROMPTS, scores
from tests.gpu.support import with_engine
from tests.oracle import WHOLE_ROWS, scored_tokens, transformers_logprobs
from tests.ranks.support import followers
from tests.ranks.threads import ranks_in_threads


@pytest.fixture
def two_ranks(is_rehearsal):
    """The settings for two ranks. They are patient, since the other tests take all the cores."""
    shares_gpu = not is_rehearsal and torch.cuda.device_count() < 2
    with ranks_in_threads() if is_rehearsal else nullcontext():  # another process would lack the stand-in
        tuning = Tuning(ranks_share_gpu=shares_gpu)
        yield {"tensor_parallel_size": 2, "distributed_timeout_seconds": 120, "_tuning": tuning}


@pytest.mark.parametrize("name", KINDS_FOR_RANKS)
@pytest.mark.usefixtures("certain_hits")
def test_two_ranks_give_the_bits_of_one_and_each_loads_what_the_other_stores(tmp_path, two_ranks, name):
    answer = write_kind(tmp_path, KINDS_FOR_RANKS[name])
    first, second = PROMPTS[0], PROMPTS[3]
    stored = EXACT | {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 64}
    expected = scores(answer(PROMPTS, 16, **EXACT))
    answer([first], 1, **stored)
    with patch.object(BatchBuffer, "load_bucket", autospec=True, side_effect=BatchBuffer.load_bucket) as replay:
        by_two = answer(PROMPTS, 16, **stored, **two_ranks)
    by_one = answer(PROMPTS, 16, **stored)

    assert scores(by_two) == scores(by_one) == expected
    assert replay.called != two_ranks["_tuning"].ranks_share_gpu
    assert by_two[0].num_cached_tokens >= len(first) - 32
    assert by_two[3].num_cached_tokens == 0
    assert by_one[3].num_cached_tokens >= len(second) - 32


@pytest.mark.parametrize("name", [name for name, kind in KINDS_FOR_RANKS.items() if not kind.engine_args])
def test_two_ranks_that_add_their_sums_agree_with_transformers(tmp_path, two_ranks, name):
    """The first prompt has an adapter, so PEFT scores it."""
    written = write_case(tmp_path / "model", KINDS_FOR_RANKS[name].case)
    adapter, others = write_adapter(tmp_path / "adapter", written), len(PROMPTS) - 1
    args = ENGINE | two_ranks | {"dtype": "float16"}
    answers = run_mixed(written.folder, PROMPTS, [adapter.folder, *[None] * others], args, **WHOLE_ROWS)
    errors = [
        np.abs(np.stack([one.row for _, one in scored_tokens(output)]) - transformers_logprobs(model, output).numpy())
        for model, output in zip([adapter.reference, *[written.reference] * others], answers, strict=True)
    ]
    assert np.quantile(np.concatenate(errors).max(1), 0.95) < 0.06  # as for one rank


def test_two_ranks_that_add_their_quantized_sums_agree_with_the_reference(tmp_path, two_ranks):
    """A quantized matrix is split by its inputs only if each rank gets whole blocks of them."""
    kind = KINDS_FOR_RANKS["quantized"]
    answer = write_kind(tmp_path, kind._replace(case=Case(kind.case.config | {"intermediate_size": 512})))
    assert errors_against_the_reference(answer, answer(PROMPTS, 8, **ENGINE, **two_ranks)).max() < 0.06


@pytest.mark.no_rehearsal
def test_the_engine_fails_and_closes_when_a_rank_dies_in_mid_answer(tiny_model, two_ranks):
    """Over NCCL, the first rank's GPU is then stuck in a collective, within a graph."""

    async def kill(llm):
        stream = llm.generate(PROMPTS[2], ENDLESS)
        await anext(stream)
        followers(llm)[0].kill()
        with pytest.raises(EngineDeadError):
            await outputs(stream)

    with_engine(tiny_model, ENGINE | two_ranks | {"max_model_len": 4096}, kill)
