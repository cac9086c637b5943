"""The checkpoints that the tests read, and who writes each."""

from typing import NamedTuple


class Case(NamedTuple):
    writer: str
    options: dict
    name: str  # what the engine calls it
    encodings: str  # those that its modules must be kept in, with "; " between them
    base: str = "llama"


def ct(preset, label, encodings, base="llama", **weights):
    groups = [(preset, ["Linear"], weights)]
    return Case("by_compressed_tensors", {"groups": groups}, f"compressed-tensors {label}", encodings, base)


def rounded(export, name, encodings, base="llama", **settings):
    settings = {"bits": 4, "group_size": 128, "sym": True} | settings
    return Case("by_auto_round", {"export": export, **settings}, name, encodings, base)


def modelopt(preset, label, encodings, base="llama", **options):
    return Case("by_modelopt", {"preset": preset, **options}, f"ModelOpt {label}", encodings, base)


def but(case, **options):
    return case._replace(options=case.options | options)


NVFP4, MXFP4, MXFP8 = "fp4, scale e4m3/16, block_scale float32/256", "fp4, scale e8m0/32", "fp8, scale e8m0/32"
W4, W4_ZEROS = "int4, zero 8, scale bfloat16/128", "int4, scale bfloat16/128, zero uint4/128"
GPTQ, GPTQ_ZEROS = "int4, zero 8, scale float16/128", "int4, scale float16/128, zero uint4/128"
W8, FP8 = "int8, zero 128, scale bfloat16/256", "fp8, scale bfloat16/256"
GPTQ_8 = "int8, zero 128, scale float16/32"
BY_ROW = {"strategy": "channel", "group_size": None}
MIXED = [
    ("NVFP4", ["re:.*mlp.*proj"], {}),
    ("FP8_DYNAMIC", ["re:.*q_proj", "lm_head"], {}),
    ("W4A16_ASYM", ["re:.*k_proj"], {}),
    ("W4A16", ["re:.*o_proj", "Embedding"], {}),
]
EXCEPTIONS = {
    "q_proj": {"bits": 8, "group_size": 32},
    "model.layers.1.mlp.up_proj": {"bits": 16},
    "lm_head": {"bits": 4},
}

TINY = {
    "ct-w4a16": ct("W4A16", "INT4", W4),
    "ct-w4a16-zeros": ct("W4A16_ASYM", "INT4", W4_ZEROS),
    "ct-w4a16-rows": ct("W4A16_ASYM", "INT4", "int4, scale bfloat16/256, zero uint4/256", **BY_ROW),
    "ct-w4a16-actorder": but(ct("W4A16_ASYM", "INT4", W4_ZEROS), shuffle_groups=True),
    "ct-w3a16": ct("W3A16", "INT3", "int3, scale bfloat16/128, zero uint4/128", symmetric=False),
    "ct-w6a16": ct("W6A16", "INT6", "int6, scale bfloat16/64, zero uint8/64", symmetric=False, group_size=64),
    "ct-w8a16": ct("W8A16", "INT8", "int8, zero 128, scale bfloat16/128"),
    "ct-w8a8": ct("W8A8", "INT8", W8),
    "ct-w8a8-zeros": ct("W8A8", "INT8", "int8, scale bfloat16/256, zero uint8/256", symmetric=False),
    "ct-w4a8": ct("W4AFP8", "INT4", W4),
    "ct-fp8": ct("FP8", "FP8", FP8),
    "ct-fp8-rows": ct("FP8_DYNAMIC", "FP8", FP8),
    "ct-fp8-blocks": ct("FP8_BLOCK", "FP8", "fp8, scale bfloat16/128"),
    "ct-nvfp4": ct("NVFP4", "NVFP4", NVFP4),
    "ct-mxfp4": ct("MXFP4", "MXFP4", MXFP4),
    "ct-mxfp8": ct("MXFP8", "MXFP8", MXFP8),
    "ct-mixed": but(ct("", "INT4 FP8 NVFP4", f"{NVFP4}; {FP8}; {W4}; {W4_ZEROS}"), groups=MIXED, ignore=[]),
    "ct-mixed-bits": but(
        ct("", "INT4 INT8", f"{W8}; int4, zero 8, scale bfloat16/256"),
        groups=[("W8A8", ["re:.*attn.*proj"], {}), ("W4A16", ["re:.*mlp.*proj"], BY_ROW)],
    ),
    "ct-phi3": ct("W4A16", "INT4", "int4, zero 8, scale bfloat16/32", "phi3", group_size=32),
    "ct-multimodal": but(ct("FP8_DYNAMIC", "FP8", FP8, "multimodal"), ignore=["lm_head", "re:.*vision.*"]),
    "gptq": rounded("auto_gptq", "GPTQ INT4", GPTQ),
    "gptq-zeros": rounded("auto_gptq", "GPTQ INT4", GPTQ_ZEROS, sym=False),
    "gptq-desc-act": rounded("auto_gptq", "GPTQ INT4", GPTQ_ZEROS, sym=False, shuffle_groups=True),
    "gptq-rows": rounded("auto_gptq", "GPTQ INT4", "int4, zero 8, scale float16/256", group_size=-1),
    "gptq-2": rounded(
        "auto_gptq", "GPTQ INT2", "int2, scale float16/32, zero uint4/32", bits=2, group_size=32, sym=False
    ),
    "gptq-3-desc-act": rounded(
        "auto_gptq", "GPTQ INT3", "int3, zero 4, scale float16/128", bits=3, shuffle_groups=True
    ),
    "gptq-dynamic": rounded("auto_gptq", "GPTQ INT4 INT8", f"{GPTQ}; {GPTQ_8}", layer_config=EXCEPTIONS),
    "gptq-qwen2": rounded("auto_gptq", "GPTQ INT4", "int4, zero 8, scale float16/64", "qwen2", group_size=64),
    "gptq-gpt2": rounded("auto_gptq", "GPTQ INT4", "int4, zero 8, scale float16/64", "gpt2", group_size=64),
    "awq": rounded("auto_awq", "AWQ INT4", GPTQ_ZEROS, sym=False),
    "awq-symmetric": rounded("auto_awq", "AWQ INT4", GPTQ),
    "awq-phi3": rounded(
        "auto_awq", "AWQ INT4", "int4, scale float16/32, zero uint4/32", "phi3", sym=False, group_size=32
    ),
    "auto-round": rounded("auto_round", "auto-round GPTQ INT4 INT8", f"{GPTQ}; {GPTQ_8}", layer_config=EXCEPTIONS),
    "auto-round-v2": rounded("auto_round:gptqmodel", "auto-round GPTQ INT4", GPTQ_ZEROS, sym=False),
    "auto-round-awq": rounded("auto_round:auto_awq", "auto-round AWQ INT4", GPTQ_ZEROS, sym=False),
    "fp8-blocks": Case("by_transformers", {}, "FP8", "fp8, scale float32/128"),
    "fp8-powers": Case("by_transformers", {"weight_block_size": (64, 32), "scale_fmt": "ue8m0"}, "FP8", MXFP8),
    "modelopt-nvfp4": modelopt("NVFP4_DEFAULT_CFG", "NVFP4", NVFP4),
    "modelopt-mixed": modelopt(
        "NVFP4_DEFAULT_CFG", "FP8 NVFP4", f"{NVFP4}; fp8, scale float32/256", fp8_modules="*self_attn.?_proj.[iw]*"
    ),
    "modelopt-fp8": modelopt("FP8_DEFAULT_CFG", "FP8", "fp8, scale float32/256"),
    "modelopt-fp8-rows": modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8", "fp8, scale float32/256"),
    "modelopt-fp8-blocks": modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "FP8", "fp8, scale float32/128"),
    "modelopt-mxfp4": modelopt("MXFP4_DEFAULT_CFG", "MXFP4", MXFP4),
    "modelopt-mxfp8": modelopt("MXFP8_DEFAULT_CFG", "MXFP8", MXFP8),
    "modelopt-int8": modelopt("INT8_WEIGHT_ONLY_CFG", "INT8", "int8, zero 128, scale float32/256"),
}
# SmolLM2's width of 576 ends in half a group of 128.
REAL = {
    "real-gptq": rounded("auto_gptq", "GPTQ INT4", GPTQ, "real"),
    "real-nvfp4": ct("NVFP4", "NVFP4", NVFP4, "real"),
    "real-fp8": ct("FP8_BLOCK", "FP8", "fp8, scale bfloat16/128", "real"),
}
_W4_32, _GPTQ_32 = "int4, scale bfloat16/32, zero uint4/32", "int4, scale float16/32, zero uint4/32"
_FP8_BLOCKS = "fp8, scale float32/128; fp8, scale float32/256"  # the down projection has only one block of inputs
_EXPERTS_ALONE = [("NVFP4", [r"re:.*\.(experts\.\d+|shared_experts)\..*proj"], {})]
_MIXED_EXPERTS = [("FP8_DYNAMIC", [r"re:.*experts.*gate_proj"], {}), ("MXFP4", [r"re:.*experts.*(up|down)_proj"], {})]


def of_experts(case, **options):
    """Here `encodings` has one for each stack, in order. Usually gate and up make one, and down the other."""
    return but(case, **options)._replace(encodings=f"{case.encodings}; {case.encodings}")


MIXTURES = {
    "experts-ct-nvfp4": of_experts(ct("", "NVFP4", NVFP4, "laguna"), groups=_EXPERTS_ALONE),
    "experts-ct-actorder": of_experts(
        ct("W4A16_ASYM", "INT4", _W4_32, "qwen3_moe", group_size=32), shuffle_groups=True
    ),
    "experts-ct-mixed": but(ct("", "FP8 MXFP4", f"{FP8}; {MXFP4}; {MXFP4}", "glm4_moe"), groups=_MIXED_EXPERTS),
    "experts-gptq": of_experts(
        rounded("auto_gptq", "GPTQ INT4", _GPTQ_32, "qwen3_moe", group_size=32, sym=False, shuffle_groups=True)
    ),
    "experts-awq": of_experts(rounded("auto_awq", "AWQ INT4", _GPTQ_32, "qwen3_moe", group_size=32, sym=False)),
    # auto-round has by now patched Qwen's class of experts, which ModelOpt could then not use.
    "experts-modelopt": of_experts(modelopt("NVFP4_DEFAULT_CFG", "NVFP4", NVFP4, "glm4_moe")),
    "experts-fp8": Case("by_transformers", {}, "FP8", _FP8_BLOCKS, "glm4_moe"),
    "experts-fp8-stacked": Case("by_transformers", {}, "FP8", _FP8_BLOCKS, "mixtral"),
    "experts-mxfp4": of_experts(Case("by_mxfp4", {}, "MXFP4", MXFP4, "gpt_oss")),
}
_SMALL_FLOATS = {name: {"bits": 16} for name in ("in_proj_a", "in_proj_b")}
_SMALL_MODULES = ["lm_head", "re:.*in_proj_(a|b|ba)$", "re:.*shared_expert_gate"]
# Here `encodings` has one for each segment of the first layer's input projection. Published checkpoints leave the
# smallest of those as floats.
HYBRIDS = {
    "qwen3_5-gptq": rounded("auto_gptq", "GPTQ INT4", f"{GPTQ}; floats", "qwen3_5", layer_config=_SMALL_FLOATS),
    "qwen3_5-awq": rounded(
        "auto_awq", "AWQ INT4", f"{GPTQ_ZEROS}; floats", "qwen3_5", sym=False, layer_config=_SMALL_FLOATS
    ),
    "qwen3_5-ct-mixed": but(
        ct("", "FP8 INT4", f"floats; {FP8}; {W4}", "qwen3_5"),
        groups=[("FP8_DYNAMIC", ["re:.*in_proj_z"], {}), ("W4A16", ["re:.*(in_proj_[ab]|[qo]_proj)$"], {})],
    ),
    "qwen3_next-nvfp4": but(ct("NVFP4", "NVFP4", f"{NVFP4}; floats", "qwen3_next"), ignore=_SMALL_MODULES),
    "lfm2-fp8": Case("by_transformers", {}, "FP8", "fp8, scale float32/128", "lfm2"),
    "qwen3_5_moe-gptq": rounded("auto_gptq", "GPTQ INT4", f"{GPTQ}; floats", "qwen3_5_moe", layer_config=_SMALL_FLOATS),
    "lfm2_moe-ct": ct("W4A16", "INT4", W4, "lfm2_moe"),
}
CASES = TINY | REAL | MIXTURES | HYBRIDS
