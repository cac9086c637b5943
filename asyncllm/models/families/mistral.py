"""Mistral is Llama with a sliding window on every layer, and Ministral has one only where `layer_types` says.

Ministral 3 scales its queries up past the length that it was first trained on. Mistral 3 is any of these beside an
image encoder.
"""

from dataclasses import replace

from asyncllm.models.attention_config import AttentionConfig, QueryGrowth
from asyncllm.models.families.family import Family, Multimodal
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.field_table import FieldTable


def _with_growing_queries(settings: CheckedSettings, layer: int, usual: AttentionConfig) -> AttentionConfig:
    rope = CheckedSettings(usual.rope, {})
    if not (strength := rope.number("llama_4_scaling_beta", 0)):
        return usual
    return usual._replace(query_growth=QueryGrowth(strength, rope.number("original_max_position_embeddings")))


MISTRAL = Family(
    "mistral",
    "MistralModel",
    other_types=("ministral",),
    options=("layer_types",),
    fields=FieldTable(  # Mistral 3's, for images
        harmless={"projector_hidden_act", "vision_feature_layer", "multimodal_projector_bias", "spatial_merge_size"}
    ),
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    has_window=lambda config, layer: True,
    image_modules=("vision_tower.", "multi_modal_projector."),
)
MINISTRAL = replace(MISTRAL, model_type="ministral", bare_architecture="MinistralModel", other_types=("mistral",))

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
MINISTRAL3 = replace(
    MISTRAL,
    model_type="ministral3",
    bare_architecture="Ministral3Model",
    other_types=(),
    options=(),
    defaults={"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    | {"rope_parameters": _YARN},
    attention=_with_growing_queries,
)
MISTRAL3 = Multimodal("mistral3", (MISTRAL, MINISTRAL, MINISTRAL3))
