"""Stored chunks are keyed by `ModelConfig.describe_kv`, so it must cover all that shapes the KV, and never change."""

import dataclasses
import json
from hashlib import sha256

import pytest

from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.config import KV_KEY_FIELDS, ModelConfig
from asyncllm.models.experts_config import ExpertsConfig
from tests.families import CONFIGS

OUTSIDE_THE_KEY = (
    *("bidirectional", "encoder"),  # such a model stores no KV
    "classifier",  # it acts only on the last layer's output
    # These act only on the last layer's output.
    *(
        "logit_cap",
        "logit_divisor",
        "eos_token_ids",
        "generation_defaults",
        "suppress_tokens",
        "generation_source",
        "generation_refusal",
        "pooling",
    ),
    # These decide which tensors are read, and the key has a digest of the tensors.
    *("vocab_size", "tied_embeddings"),
    "max_positions",  # a limit; where it sets RoPE's factor, `rope` holds the result
    *("dtype", "gpu_dtype"),  # the engine adds the dtype that it really uses, which may be another
)
# A change to one of these makes all that users have stored for that family unreachable.
DIGESTS = {
    "llama": "b2eb2f9ebbf803ba",
    "mistral": "ee0899a879b12b68",
    "mistral without a window": "f6d5a034025aeb84",
    "qwen2": "3df16746a82312c1",
    "qwen2 with a window": "e6e54a826ffe0ec6",
    "qwen3": "28fe4b67a6787f32",
    "gemma2": "448c2e9e72d55999",
    "gemma3": "b3b7de7475281271",
    "phi3": "3a8e3a1a62e3d76c",
    "phi4 mini": "78603c21efe048f5",
    "gpt2": "5cebae8a553afe07",
}


def read_config(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return ModelConfig.read(folder)


def test_every_field_is_either_in_the_key_or_known_not_to_shape_the_kv():
    names = [field.name for field in dataclasses.fields(ModelConfig)]
    assert sorted(names) == sorted(KV_KEY_FIELDS + OUTSIDE_THE_KEY), "list it in KV_KEY_FIELDS or OUTSIDE_THE_KEY"


@pytest.mark.parametrize("field", [field for field in KV_KEY_FIELDS if field not in ("attention", "experts")])
def test_each_listed_field_changes_the_key(tmp_path, field):
    config, gemma = read_config(tmp_path, "llama"), read_config(tmp_path, "gemma3")
    other = {"family": gemma.family, "rope": gemma.rope, "window_rope": gemma.rope}.get(field, "another value")
    assert dataclasses.replace(config, **{field: other}).describe_kv(64) != config.describe_kv(64)


@pytest.mark.parametrize("field", AttentionConfig._fields)
def test_all_that_a_family_can_change_in_a_layers_attention_changes_the_key(tmp_path, field):
    config = read_config(tmp_path, "llama")
    config = dataclasses.replace(config, family=dataclasses.replace(config.family, attention=lambda *given: given[-1]))
    first, second = config.attention
    changed = (first, second._replace(**{field: 0 if field == "kv_layer" else "another value"}))
    assert dataclasses.replace(config, attention=changed).describe_kv(64) != config.describe_kv(64)


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(ExpertsConfig)])
def test_each_setting_of_the_experts_changes_the_key(tmp_path, field):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"model_type": "qwen3_moe"}))
    config = ModelConfig.read(tmp_path)
    changed = dataclasses.replace(config.experts, **{field: "another value"})
    assert dataclasses.replace(config, experts=changed).describe_kv(64) != config.describe_kv(64)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_keeps_its_key(tmp_path, name):
    config = read_config(tmp_path, name)
    assert sha256(config.describe_kv(64) + config.describe_kv(2048)).hexdigest()[:16] == DIGESTS[name]
