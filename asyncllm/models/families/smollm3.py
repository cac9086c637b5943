"""SmolLM3 is Llama without RoPE in every fourth layer."""

from asyncllm.models.families.family import Family
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.field_table import FieldTable


def _has_rope(settings: CheckedSettings, layer: int) -> bool:
    if "no_rope_layers" not in settings.values:
        return (layer + 1) % settings.size("no_rope_layer_interval", 4) != 0
    # Despite the list's name, a 1 in it means that the layer has RoPE.
    return bool(settings.for_layer("no_rope_layers", layer).choice("no_rope_layers", (0, 1)))


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3Model",
    options=("attention_bias", "mlp_bias", "layer_types"),
    fields=FieldTable(honoured={"no_rope_layers", "no_rope_layer_interval"}),
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    has_window=lambda config, layer: (
        bool(config.get("use_sliding_window")) and not _has_rope(CheckedSettings(config, {}), layer)
    ),
    attention=lambda settings, layer, usual: usual if _has_rope(settings, layer) else usual._replace(rope={}),
)
