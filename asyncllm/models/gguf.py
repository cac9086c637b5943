"""Matches a GGUF file to a family: the model's config, and which of the file's tensors each of its modules is."""

from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from pathlib import Path

from asyncllm.checkpoints.files import read_json
from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.generation import end_token_ids, sampling_defaults
from asyncllm.checkpoints.gguf.settings import EMBEDDING, HEAD, GgufSettings
from asyncllm.checkpoints.gguf.weights import Wanted
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import HEADS
from asyncllm.models.pooling import PoolingConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.types.errors import StartupError


def read_config(file: GgufFile, settings: GgufSettings, generation_folder: Path | None) -> ModelConfig:
    if generation_folder:
        generation, refusal = read_json(generation_folder / "generation_config.json"), None
    else:
        generation, refusal = sampling_defaults(file)
    stored = settings.config | {"eos_token_id": end_token_ids(file)}
    try:
        config = ModelConfig.from_settings(stored, generation, PoolingConfig.of_mode(settings.pooling_mode))
    except StartupError as error:
        raise StartupError(f"{file.path}: {str(error).removeprefix('config.json: ')}") from error

    def has_bias(*modules: str) -> bool:
        return any(f"blk.0.{module}.bias" in file.tensors for module in modules)

    return replace(
        config,
        # The converter has already added Gemma's 1 to the norms, and has transposed GPT-2's matrices.
        family=replace(config.family, norm_offset=0, transposed=False),
        # If all matrices are quantized, the dtype is only that of the KV and of a GPU's activations. float16 keeps
        # more of the KV's bits, but most models were trained in bfloat16, and their activations may overflow it.
        dtype=config.dtype or "float16",
        gpu_dtype=config.dtype or "bfloat16",
        generation_source=config.generation_source if generation_folder else "The GGUF file's general.sampling",
        generation_refusal=refusal or config.generation_refusal,
        qkv_bias=has_bias("attn_q", "attn_qkv"),
        attention_out_bias=has_bias("attn_output"),
        mlp_bias=has_bias("ffn_up"),
    )


def wanted_tensors(file: GgufFile, architecture: str, config: ModelConfig) -> dict[str, Wanted]:
    """Every tensor that the decoder will read, by its name in `transformers`' bare decoder, which may lack a head."""
    names, hidden = config.family.names, config.hidden_size
    wanted: dict[str, Wanted] = {}

    def add(
        module: str,
        stored_as: str,
        shape: tuple[int, ...],
        bias: bool = False,
        head: int = 0,
        rows: range | None = None,
    ) -> None:
        wanted[f"{module}.weight"] = Wanted(f"{stored_as}.weight", shape, head, rows)
        if bias:
            wanted[f"{module}.bias"] = Wanted(f"{stored_as}.bias", shape[:1], head, rows)

    add(names.embedding, EMBEDDING, (config.vocab_size, hidden))
    add(names.final_norm, "output_norm", (hidden,), config.family.layer_norm)
    if f"{HEAD}.weight" in file.tensors:
        add(HEADS[0], HEAD, (config.vocab_size, hidden))
    if names.positions:
        add(names.positions, "position_embd", (config.max_positions, hidden))

    query_norm, key_norm = names.query_key_norms or (None, None)
    norms = [
        (names.attention_norm, "attn_norm", hidden),
        (names.attention_out_norm, "post_attention_norm", hidden),
        (names.mlp_norm, "ffn_norm", hidden),
        (names.mlp_out_norm, "post_ffw_norm", hidden),
        (query_norm, "attn_q_norm", config.head_size),
        (key_norm, "attn_k_norm", config.head_size),
    ]
    matrices = {names.attention_out: "attn_output", names.down: "ffn_down"}
    matrices |= zip(names.qkv, ("attn_q", "attn_k", "attn_v") if names.qkv[1:] else ("attn_qkv",), strict=True)
    matrices |= zip(names.up, ("ffn_gate", "ffn_up") if names.up[1:] else ("ffn_up",), strict=True)
    interleaved = names.qkv[:2] if architecture == "llama" else ()
    for index, parts in enumerate(ModelSpec(config).layers):
        layer, block = f"{names.layers}.{index}.", f"blk.{index}."
        for norm, stored_as, size in norms:
            if norm:
                add(layer + norm, block + stored_as, (size,), config.family.layer_norm)
        for matrix in (*parts.mixer.matrices, *parts.feed_forward.matrices):
            sizes = matrix.outputs if matrix.modules[1:] else [sum(matrix.outputs)]
            is_fused = matrix.modules == names.qkv and f"{block}attn_qkv.weight" in file.tensors
            for module, rows in zip(
                matrix.modules, starmap(range, pairwise(accumulate(sizes, initial=0))), strict=True
            ):
                stored_as, outputs = ("attn_qkv", sum(sizes)) if is_fused else (matrices[module], len(rows))
                head, part = config.head_size if module in interleaved else 0, rows if is_fused else None
                add(layer + module, block + stored_as, (outputs, matrix.inputs), matrix.bias, head, part)
    return wanted
