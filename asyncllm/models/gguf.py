"""Makes the config of a model in GGUF. `gguf_tensors.py` finds its weights."""

from dataclasses import replace
from pathlib import Path

from asyncllm.checkpoints.files import read_json
from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.generation import end_token_ids, sampling_defaults
from asyncllm.checkpoints.gguf.settings import GgufSettings
from asyncllm.models.config import ModelConfig
from asyncllm.models.pooling import PoolingConfig
from asyncllm.models.recurrent_config import SORTED_QKVZ, DeltaNetConfig, RecurrentConfig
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

    first_with_attention = config.recurrent.layers.index(False) if config.recurrent else 0

    def has_bias(*modules: str) -> bool:
        return any(f"blk.{first_with_attention}.{module}.bias" in file.tensors for module in modules)

    return replace(
        config,
        # The converter has already added 1 to the norms that need it, and has transposed GPT-2's matrices.
        family=replace(config.family, norm_offset=0, transposed=False),
        recurrent=_as_stored(file, config.recurrent),
        # If all matrices are quantized, the dtype is only that of the KV and of a GPU's activations. float16 keeps
        # more of the KV's bits, but most models were trained in bfloat16, and their activations may overflow it.
        dtype=config.dtype or "float16",
        gpu_dtype=config.dtype or "bfloat16",
        generation_source=config.generation_source if generation_folder else "The GGUF file's general.sampling",
        generation_refusal=refusal or config.generation_refusal,
        qkv_bias=has_bias("attn_q", "attn_qkv", "attn_kv_a_mqa"),
        attention_out_bias=has_bias("attn_output"),
        mlp_bias=has_bias("ffn_up"),
    )


def _as_stored(file: GgufFile, own: RecurrentConfig | None) -> RecurrentConfig | None:
    """Only Qwen3-Next's first files have `in_proj_qkvz` whole. Later ones have two tensors, whose types may differ."""
    is_whole = any(name.endswith(".ssm_in.weight") for name in file.tensors)
    if isinstance(own, DeltaNetConfig) and "qkvz" in own.projections and not is_whole:
        return own._replace(projections=SORTED_QKVZ)
    return own
