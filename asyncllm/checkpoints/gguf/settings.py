"""Turns a GGUF file's metadata back into the config.json that its converter read, as far as the file records it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asyncllm.checkpoints.gguf.architectures import ARCHITECTURES
from asyncllm.checkpoints.gguf.architectures.architecture import KV_HEADS, MLP_SIZE, Architecture, Reading
from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.metadata import Keys
from asyncllm.checkpoints.gguf.rope import read_rope
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES
from asyncllm.types.errors import StartupError

EMBEDDING, HEAD, ROUTER = "token_embd", "output", "ffn_gate_inp"

_POOLING_MODES = (None, "mean", "cls", "lasttoken")  # by `pooling_type`
# These small matrices may be in float32 whatever the model was trained in.
_OFTEN_FLOAT32 = tuple(
    f".{module}.weight"
    for module in (
        *(ROUTER, f"{ROUTER}_shexp"),
        *("inp_gate", "proj"),  # Gemma 4's, for per-layer embeddings
        *("shortconv.conv", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ssm_ba"),  # a recurrent layer's taps and gates
    )
)
# Keys that change nothing, whatever their value.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),  # a model has only one kind of norm
    "use_parallel_residual",  # Qwen1.5's files set it by mistake; only other architectures have such a residual
)
# Keys of features that an architecture lacks unless it reads them, and the value that turns each off.
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_feed_forward_length"), 0),
    **dict.fromkeys(("expert_shared_count", "expert_shared_feed_forward_length", "leading_dense_block_count"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor"), 1),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), 1),
    "attention.sliding_window": 0,
    "attention.causal": True,
}


class GgufSettings(NamedTuple):
    architecture: Architecture
    config: dict[str, Any]  # as in config.json
    pooling_mode: str | None  # as sentence-transformers names it
    spare_tensors: set[str]  # those that are no weights of the decoder


def read_settings(file: GgufFile) -> GgufSettings:
    """Every key of the architecture is a part of the model's arithmetic, so one that we don't know is refused."""
    name = _architecture(file)
    architecture, keys = ARCHITECTURES[name], Keys(file, f"{name}.")
    pooling_mode = _POOLING_MODES[keys.size("pooling_type", 0, least=0, most=len(_POOLING_MODES) - 1)]
    # The last blocks may be for multi-token prediction. They only guess ahead, so they can't change an answer.
    blocks = keys.size("block_count", most=len(file.tensors))
    layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    guessers = {f"blk.{block}" for block in range(layers, blocks)}
    spare = {tensor for tensor in file.tensors if ".".join(tensor.split(".")[:2]) in guessers}

    config = _sizes(file, keys, layers, architecture)
    # An embedding model may have had a head of its own that was left out, so it is not taken to be tied.
    config["tie_word_embeddings"] = f"{HEAD}.weight" not in file.tensors and not pooling_mode
    if architecture.like_llama:
        rope, tensors = read_rope(file, keys, config["max_position_embeddings"])
        config |= rope | {"rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon")}
        spare |= tensors
    usual = dict.fromkeys(("attention.value_length", "attention.head_dim", "rope.dimension_count"), config["head_dim"])
    usual["rope.freq_base_swa"] = config.get("rope_theta")
    config |= architecture.read(Reading(file, keys, layers, config, spare))
    if refusal := keys.refusal(_NEUTRAL | usual, _HARMLESS):
        raise StartupError(refusal)
    config["dtype"] = _dtype(file, file.tensors.keys() - spare)
    return GgufSettings(architecture, config, pooling_mode, spare)


def _architecture(file: GgufFile) -> str:
    kind, architecture = file.metadata.get("general.type", "model"), file.metadata.get("general.architecture")
    if kind != "model":
        raise StartupError(f"{file.path} is not a model: its general.type is {kind!r:.80}")
    if architecture not in list(ARCHITECTURES):
        raise StartupError(
            f"{file.path}: architecture {architecture!r:.80} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    return str(architecture)


def _sizes(file: GgufFile, keys: Keys, layers: int, architecture: Architecture) -> dict[str, Any]:
    def first_layers(key: str, default: int | None = None) -> int:
        if key in architecture.varying:  # a layer that lacks the part has a size of 0
            return next(filter(None, keys.sizes(key, layers, default, least=0)), 0)
        sizes = keys.sizes(key, layers, default)
        keys.allow(key, sizes[0], sizes[:1] * layers)
        return sizes[0]

    if (embedding := file.tensors.get(f"{EMBEDDING}.weight")) is None:
        raise StartupError(f"tensor {EMBEDDING}.weight is missing from {file.path}")
    hidden, heads = keys.size("embedding_length"), first_layers("attention.head_count")
    if not architecture.has_mlp:
        keys.ignore(MLP_SIZE)
    return {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": first_layers(MLP_SIZE if architecture.has_mlp else f"expert_{MLP_SIZE}"),
        "num_hidden_layers": layers,
        "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": first_layers(KV_HEADS, heads),
        "head_dim": keys.size("attention.key_length", hidden // heads or None),
        "sliding_window": None,
    }


def _dtype(file: GgufFile, names: Iterable[str]) -> str | None:
    """The narrowest type that holds the float matrices, or None if all are quantized. Stacks of biases don't count."""
    weights = (file.tensors[name] for name in names if name.endswith(".weight") and not name.endswith(_OFTEN_FLOAT32))
    dtypes = {FLOAT_DTYPES.get(tensor.type.name) for tensor in weights if len(tensor.shape) > 1} - {None}
    return "float32" if len(dtypes) > 1 else next(iter(dtypes), None)
