"""A case for each way in which a layer is shared out, in widths that 4 ranks can share. Most have 2 KV heads."""

from tests.architectures.cases import CASES as FAMILIES
from tests.architectures.harness import Case
from tests.families import CONFIGS

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"moe_intermediate_size": 32}
_LATENT = _EXPERTS | {"num_attention_heads": 4, "num_key_value_heads": 4}
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_CHANGES = {
    "olmo2": {},  # a norm over all heads
    "glm4": {},  # a fused MLP, and RoPE on neighbours
    "qwen3_moe": _EXPERTS,
    "glm4_moe": _EXPERTS,  # a shared expert
    "gpt_oss": {"intermediate_size": 32},  # sinks, and experts with biases
    "laguna": _EXPERTS | {"shared_expert_intermediate_size": 32},  # gates, and heads that differ by layer
    "gemma4": {"hidden_size_per_layer_input": 32},  # shared KV, and per-layer embeddings
    "gemma-4-26B-A4B-it": {},  # experts beside an MLP, and keys that are values
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None},
    "lfm2-biased": {},
    "lfm2_moe": {},
    "qwen3_5": _DELTA,
    "qwen3_next": _DELTA,  # its projection is grouped by key head
}
CASES = {name: FAMILIES[name]._replace(config=FAMILIES[name].config | own) for name, own in _CHANGES.items()}
CASES |= {name: Case(CONFIGS[name] | _HEADS) for name in ("llama", "qwen2", "gemma3", "phi3")}
CASES["gpt2"] = Case(CONFIGS["gpt2"] | {"n_head": 4})  # transposed and fused, with biases
