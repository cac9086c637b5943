"""What the cases in `cases/` must pass."""

import pytest

from tests.architectures.cases import CASES
from tests.architectures.harness import MAX_ERROR, assert_the_same_bits, error_against_transformers

# These show only that a config.json or the tensors' names are read rightly. Other cases run the same ops.
ONLY_READ_DIFFERENTLY = {
    *("ministral3-defaults", "mistral3-respelt", "Ministral-3-3B-Instruct-2512", "Mistral-Small-3.1-24B-Instruct-2503"),
    *("olmo3-respelt", "OLMo-2-0425-1B-Instruct", "gemma4-respelt", "gemma4-defaults", "gemma-4-12B-it"),
    *("deepseek_v3-dense", "Kimi-K2-Instruct", "Moonlight-16B-A3B"),
    *("LFM2-1.2B", "lfm2-biased", "LFM2-8B-A1B", "lfm2_moe-unbiased", "qwen3_5-respelt"),
    *("Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B-Instruct"),
}
DISTINCT = [name for name in CASES if name not in ONLY_READ_DIFFERENTLY]


@pytest.mark.parametrize("name", CASES)
def test_logprobs_agree_with_transformers(written, name):
    assert error_against_transformers(written(name)) < MAX_ERROR


@pytest.mark.parametrize("name", DISTINCT)
def test_the_reference_back_end_agrees_too(written, name):
    assert error_against_transformers(written(name), backend="reference") < MAX_ERROR


@pytest.mark.parametrize("name", DISTINCT)
async def test_the_same_bits_however_it_is_run(written, name, tmp_path, certain_hits):
    await assert_the_same_bits(written(name), tmp_path)
