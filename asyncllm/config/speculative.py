"""Reads vLLM's `speculative_config`, which may name a draft model."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.config.quantization import NAMES as QUANTIZATION_NAMES
from asyncllm.config.setting import POSITIVE, Constraint, bad_setting, json_object, one_of
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

SpeculativeConfig = Mapping[str, Any] | str | None

# These guess from the text so far, which an exact engine does without being asked.
_NGRAM_METHODS = ("ngram", "ngram_gpu", "suffix")
_NGRAM_MODELS = ("ngram", "[ngram]")
METHODS = ("draft_model", *_NGRAM_METHODS)

_CONSTRAINTS = {
    "method": one_of(*METHODS),
    "model": Constraint("a hub name or a folder", lambda value: isinstance(value, str | os.PathLike) and value != ""),
    "revision": Constraint("a string", lambda value: isinstance(value, str)),
    "quantization": one_of(*QUANTIZATION_NAMES),
    "num_speculative_tokens": POSITIVE,
    # vLLM's other ways keep tokens that the model would not have chosen.
    "rejection_sample_method": one_of("standard", "block"),
}
_DRAFT_KEYS = ("model", "revision", "quantization", "num_speculative_tokens")  # in the order of `DraftSettings`
# These say only how guesses are made, or how fast, so they can't change an answer. Some are from older vLLMs.
_TUNING_KEYS = """
    attention_backend code_revision disable_by_batch_size disable_logprobs disable_mqa_scorer
    disable_padded_drafter_batch draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
    draft_load_config draft_sample_method draft_temperature_scale draft_tensor_parallel_size
    enable_adaptive_verification enforce_eager kv_cache_dtype max_model_len moe_backend
    num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only prefill_skip_draft_verification
    prompt_lookup_max prompt_lookup_min suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
    use_local_argmax_reduction
"""


class DraftSettings(NamedTuple):
    model: str
    revision: str | None = None
    quantization: str | None = None  # None lets the engine pick the fastest
    most_tokens: int | None = None  # a cap on the tokens that are guessed in one step


def read_draft(config: SpeculativeConfig) -> DraftSettings | None:
    """The draft model that `config` names, if any. Raises a StartupError for what can't be done."""
    given = _read_keys(config)
    if given.get("method") in _NGRAM_METHODS or given.get("model") in _NGRAM_MODELS:
        return None
    if "model" in given:
        return DraftSettings(os.fspath(given["model"]), *map(given.get, _DRAFT_KEYS[1:]))
    if "method" in given:
        raise StartupError('speculative_config has the method draft_model, but no model: add "model": NAME')
    return None


def drop_unused_keys(config: SpeculativeConfig) -> dict[str, Any] | None:
    """The same config without the keys that have no effect, which one warning names."""
    given = _read_keys(config)
    used = {key: given[key] for key in _DRAFT_KEYS if key in given} if read_draft(given) else {}
    if unused := [key for key in given if key not in (*used, "method") and given[key] not in _NGRAM_MODELS]:
        logger.warning("These keys of speculative_config have no effect, and change no answer: %s", ", ".join(unused))
    return used or None


def _read_keys(config: SpeculativeConfig) -> dict[str, Any]:
    given = {str(key).replace("-", "_"): value for key, value in json_object(config).items() if value is not None}
    # The method comes first, since one that we lack is the cause of any key that only it has.
    for key, constraint in _CONSTRAINTS.items():
        if key in given and not constraint.accepts(given[key]):
            raise bad_setting(f"speculative_config.{key}", constraint.wording, given[key])
    if unknown := sorted(given.keys() - {*_CONSTRAINTS, *_TUNING_KEYS.split()}):
        raise StartupError(
            f"speculative_config can't take the key {unknown[0]!r}: a draft model is given by {', '.join(_DRAFT_KEYS)}"
        )
    return given
