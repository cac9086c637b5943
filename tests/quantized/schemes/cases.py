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
CASES = TINY | REAL
