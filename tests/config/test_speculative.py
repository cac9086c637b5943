"""`speculative_config` and `kv_cache_dtype`, as far as they are checked before a model is read."""

from pathlib import Path

import pytest

from asyncllm import AsyncEngineArgs
from asyncllm.config.speculative import DraftSettings
from asyncllm.types.errors import StartupError

DRAFT = {"model": "small"}
SHARING = {"kv_store": "lm://127.0.0.1:1", "kv_share_with_vllm": True, "kv_hash_algorithm": "sha256"}


def checked(**settings):
    args = AsyncEngineArgs("large", **settings)
    args.check()
    return args


@pytest.mark.parametrize(
    ("config", "draft"),
    [
        ('{"model": "small", "num_speculative_tokens": 3}', DraftSettings("small", None, None, 3)),
        ({"method": "draft_model", "model": Path("small"), "revision": "v1"}, DraftSettings("small", "v1")),
        (DRAFT | {"quantization": "fp8", "num-speculative-tokens": 2, "method": None}, ("small", None, "fp8", 2)),
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}, None),
        ({"method": "suffix", "model": "small"}, None),
        ({"model": "[ngram]"}, None),
        ({}, None),
        (None, None),
    ],
)
def test_only_a_draft_model_makes_the_engine_exact(config, draft):
    args = checked(speculative_config=config)
    assert (args.draft_model, args.exact) == (draft, True if draft else None)


def test_keys_that_change_no_answer_get_one_warning_however_often_the_settings_are_checked(caplog):
    args = checked(speculative_config=DRAFT | {"draft_tensor_parallel_size": 1, "max_model_len": 9})
    args.check()
    (record,) = caplog.records
    assert record.getMessage().endswith(": draft_tensor_parallel_size, max_model_len")
    assert args.draft_model == DraftSettings("small")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DRAFT | {"method": "eagle3", "eagle_layers": 2}, "method must be draft_model, ngram, .* got 'eagle3'"),
        ({"method": "mtp"}, "method must be"),
        ({"method": "draft_model"}, "but no model"),
        (DRAFT | {"modle": "x"}, "the key 'modle'"),
        (DRAFT | {"rejection_sample_method": "synthetic"}, "rejection_sample_method must be"),
        *((DRAFT | {"num_speculative_tokens": bad}, "must be a positive integer") for bad in (0, "3", True, 1.5)),
        *(({"model": bad}, "model must be a hub name") for bad in ("", 5, ["a"])),
        (DRAFT | {"revision": 5}, "revision must be a string"),
        (DRAFT | {"quantization": "int3"}, "quantization must be"),
        *((bad, "must be a JSON object") for bad in ("small", "[1]", 5)),
    ],
)
def test_a_bad_config_is_refused_in_one_line(config, cause):
    with pytest.raises(StartupError, match=rf"^speculative_config.*{cause}[^\n]*$"):
        checked(speculative_config=config)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculative_config": DRAFT, "exact": False}, "leave out --no-exact"),
        ({"speculative_config": DRAFT, "backend": "reference"}, "leave out --backend reference"),
        ({"speculative_config": DRAFT, "speculation": False}, "speculation is off"),
        ({"speculative_config": DRAFT, **SHARING}, "can't share KV with vLLM beside a draft model"),
        ({"kv_cache_dtype": "fp8", **SHARING}, "can't share KV with vLLM when kv_cache_dtype is fp8"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be auto, int8, .* got 'fp8_e5m2'"),
    ],
)
def test_what_cannot_go_together_is_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        checked(**settings)
