"""The names that `--quantization` takes, and which checkpoints each agrees with."""

from asyncllm.types.errors import StartupError

ROUNDING_NAMES = ("int8", "fp8")  # these also round a checkpoint of floats
# vLLM's names, each with the words that must be in the description of a checkpoint, such as "ModelOpt NVFP4".
NAMES = {
    "int8": "INT8",
    **dict.fromkeys(("fp8", "fbgemm_fp8"), "FP8"),
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), "AWQ"),
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), "GPTQ"),
    **dict.fromkeys(("auto-round", "inc"), "auto-round"),
    "compressed-tensors": "compressed-tensors",
    **dict.fromkeys(("modelopt", "modelopt_mixed"), "ModelOpt"),
    "modelopt_fp4": "ModelOpt NVFP4",
    "modelopt_mxfp8": "ModelOpt MXFP8",
    "mxfp4": "MXFP4",
    "mxfp8": "MXFP8",
    "gguf": "GGUF",
}


def check_agreement(name: str | None, stored: str | None, shares_kv_with_vllm: bool) -> None:
    """`stored` describes how the checkpoint is quantized, if it is."""
    if name and stored and not set(NAMES[name].split()) <= set(stored.split()):
        raise StartupError(
            f"quantization is {name!r}, but the checkpoint is {stored}, and weights are never rounded twice: "
            "leave quantization out"
        )
    if name and not stored and name not in ROUNDING_NAMES:
        raise StartupError(
            f"quantization is {name!r}, but the checkpoint is not quantized: leave quantization out, or round the "
            f"weights with {' or '.join(ROUNDING_NAMES)}"
        )
    if shares_kv_with_vllm and (weights := stored or name):
        raise StartupError(
            f"can't share KV with vLLM when the weights are {weights}: it rounds in other ways, and its "
            "keys don't tell the kinds apart"
        )
