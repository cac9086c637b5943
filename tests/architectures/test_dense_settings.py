"""What the families without experts refuse, and their stored KV's keys. No weights are needed for either."""

import tracemalloc
from hashlib import sha256

import numpy as np
import pytest

from asyncllm import StartupError
from asyncllm.models.config import ModelConfig
from asyncllm.models.pooling import PoolingConfig
from asyncllm.models.rope import rope_table
from tests.architectures.cases import CASES
from tests.architectures.harness import TOKENS
from tests.worker.test_startup import assert_refused

FULL, SLIDING = "full_attention", "sliding_attention"
# A change to one of these makes all that users have stored for that family unreachable.
DIGESTS = {
    "Ministral-8B-Instruct-2410": "3566cb78f59545da",
    "ministral3": "85fc3b8cdc0a9925",
    "granite-3.3-2b-instruct": "0c4841fffd510b2b",
    "olmo2": "2a907e4874b6a90e",
    "Olmo-3-7B-Instruct": "6fb6046c8cd5e294",
    "SmolLM3-3B": "ab3b7a80d3174eed",
    "glm4": "736aa28b7bf18f84",
    "gemma4": "7b41de84121b4c3b",
}


def read(name, **changes):
    return ModelConfig.from_settings(CASES[name].config | TOKENS | changes, None, PoolingConfig())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral3-respelt", {"text_config": {"model_type": "mistral4"}}, "text_config's model_type = 'mistral4'"),
        (
            "mistral3-respelt",
            {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "llava"},
            "disagree",
        ),
        ("mistral3-respelt", {"text_config": None}, "needs a text_config"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "original_max_position_embeddings must"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": "x"}}, "llama_4_scaling_beta must"),
        ("granite", {"rope_theta": 0}, "RoPE settings are not valid"),
        ("granite", {"rope_theta": -1}, "RoPE settings are not valid"),
        ("granite", {"rope_scaling": {"type": "yarn", "factor": float("inf")}}, "not valid: factor is inf"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier must be a positive number"),
        ("granite", {"logits_scaling": "8"}, "logits_scaling must be a positive number"),
        ("olmo3", {"rope_parameters": {SLIDING: {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor is not"),
        ("olmo3", {"rope_parameters": {FULL: 5}}, "rope_parameters must hold objects"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers must list a value for each of 3 layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 4]}, "no_rope_layers = 4"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval must be a positive integer"),
        ("glm4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1 is not supported"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers leaves layer 1 no earlier layer"),
        ("gemma4", {"num_kv_shared_layers": 9}, "num_kv_shared_layers leaves layer 0 no earlier layer"),
        ("gemma4", {"num_kv_shared_layers": -1}, "num_kv_shared_layers must be"),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 8}}}, "num_kv_shared_layers leaves layer 5"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config may not set 'skip'"),
        ("gemma4", {"per_layer_config": {"first": {}}}, "per_layer_config must map"),
        ("gemma4", {"num_global_key_value_heads": 3}, "4 attention heads can't share 3"),
        ("gemma4", {"global_head_dim": 0}, "global_head_dim must be a positive integer"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input = 200 must equal vocab_size"),
        ("gemma4", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters must hold objects"),
        ("gemma4", {"layer_types": [FULL]}, "layer_types must be"),
        ("gemma4", {"layer_types": "full"}, "layer_types must be"),
        ("gemma4", {"layer_types": [FULL], "sliding_window": None}, "sliding_window must be"),
    ],
)
def test_a_bad_setting_is_named(name, changes, message):
    with pytest.raises(StartupError, match=message):
        read(name, **changes)


def test_a_multiplier_counts_only_for_granite():
    multipliers = dict.fromkeys(["embedding_multiplier", "attention_multiplier", "residual_multiplier"], 3)
    assert read("olmo2", logits_scaling=3, **multipliers) == read("olmo2")


def test_glm4s_reordered_keys_are_not_shared_with_vllm(written, mock_server):
    sharing = {"kv_store": mock_server.url, "kv_share_with_vllm": True, "kv_hash_algorithm": "sha256_cbor"}
    assert_refused(written("glm4").folder, "can't share KV with vLLM for glm4", **sharing)


@pytest.mark.parametrize("name", DIGESTS)
def test_each_family_keeps_its_key(name):
    assert sha256(read(name).describe_kv(64)).hexdigest()[:16] == DIGESTS[name]


def test_a_long_contexts_rope_table_takes_little_more_memory_to_make_than_to_keep():
    rope = read("gemma4").attention[-1].rope
    tracemalloc.start()
    try:
        table, (_, peak) = rope_table(rope, 32768 + 5), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * table.nbytes
    positions = np.arange(len(table))  # the first pair turns by one radian for each
    np.testing.assert_allclose(table[:, 0], np.cos(positions), atol=1e-6)
