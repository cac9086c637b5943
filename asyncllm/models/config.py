"""What config.json and generation_config.json say about a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from asyncllm.errors import StartupError
from asyncllm.models.folder import read_json
from asyncllm.models.rope import Rope, read_rope

ARCHITECTURE = "LlamaForCausalLM"
_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: str | None
    eos_token_ids: frozenset[int]
    generation_defaults: Mapping[str, Any]  # by SamplingParams' names

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = {name: value for name, value in read_json(folder / "config.json").items() if value is not None}
        generation_file = folder / "generation_config.json"
        generation = read_json(generation_file) if generation_file.exists() else {}
        _refuse_unsupported(config)
        config.setdefault("max_position_embeddings", 2048)

        def size(name: str, default: int | None = None) -> int:
            value = config.get(name, default)
            if not isinstance(value, int) or value < 1:
                raise StartupError(f"config.json: {name} must be a positive integer, not {value!r}")
            return value

        heads = size("num_attention_heads")
        kv_heads = size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError(f"config.json: {heads} attention heads can't share {kv_heads} key/value heads evenly")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            layers=size("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size("head_dim", size("hidden_size") // heads),
            max_positions=size("max_position_embeddings"),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            rope=read_rope(config),
            attention_bias=bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            dtype=config.get("dtype", config.get("torch_dtype")),
            eos_token_ids=_token_ids(config.get("eos_token_id")) | _token_ids(generation.get("eos_token_id")),
            generation_defaults={
                ours: generation[theirs]
                for theirs, ours in _SAMPLING_DEFAULTS.items()
                if generation.get(theirs) is not None
            },
        )


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    model_type = config.get("model_type")
    architectures = config.get("architectures") or [ARCHITECTURE if model_type == "llama" else model_type]
    if ARCHITECTURE not in architectures:
        raise StartupError(f"architecture {architectures[0]!r} is not supported; {ARCHITECTURE} is")
    if "quantization_config" in config:
        raise StartupError("quantized checkpoints are not supported: use one in bfloat16, float16 or float32")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config['hidden_act']!r} is not supported; 'silu' is")


def _token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or [])
