"""Sound checkpoints, each with one fault."""

import re

import pytest
import torch

from asyncllm import AsyncLLM, StartupError
from tests.quantized.schemes.support import edited_copy

pytestmark = pytest.mark.timeout(600)  # the first test waits while all the checkpoints are written
DOWN = "model.layers.1.mlp.down_proj"


def first(value):
    def change(tensor):
        tensor.view(-1)[:1] = torch.tensor(value).to(tensor.dtype)
        return tensor

    return change


CHANGES = {
    **{text: first(float(text)) for text in ("inf", "nan", "0", "8", "255")},
    "off centre": lambda one: torch.full_like(one, 0x66666666),
    "one off centre": lambda one: one ^ (torch.arange(one.numel()) == 0).view_as(one),
    "uneven": torch.zeros_like,
    "missing": None,
    "unknown": lambda _: torch.ones(384),
    "floats": torch.Tensor.bfloat16,
    "e5m2": lambda one: one.view(torch.float8_e5m2),
    "bytes": lambda one: one.view(torch.uint8),
    "short": lambda one: one[1:],
    "transposed": torch.t,
}
FAULTS = [
    ("gptq", "scales", "inf", "has a scale that is not finite"),
    ("awq", "scales", "nan", "has a scale that is not finite"),
    ("ct-mxfp4", "weight_scale", "255", "has a scale that is not finite"),
    ("modelopt-nvfp4", "weight_scale", "nan", "has a scale that is not finite"),
    ("ct-nvfp4", "weight_global_scale", "0", "has a scale that is not finite"),
    ("ct-nvfp4", "weight_global_scale", "inf", "weight_global_scale is not finite"),
    ("ct-fp8", "weight", "nan", "weight has a weight that is NaN"),
    ("ct-w4a8", "weight", "8", "need more than the config's 4 bits"),
    ("gptq", "qzeros", "off centre", "but the config says that the weights are symmetric"),
    ("gptq-3-desc-act", "qzeros", "one off centre", "but the config says that the weights are symmetric"),
    ("gptq-desc-act", "g_idx", "uneven", "g_idx must put 128 inputs in each group"),
    ("gptq-desc-act", "g_idx", "missing", "g_idx is missing"),
    ("ct-w4a16-zeros", "weight_zero_point", "missing", "weight_zero_point is missing"),
    ("modelopt-nvfp4", "weight_scale_2", "missing", "weight_scale_2 is missing"),
    ("fp8-blocks", "weight_scale_inv", "missing", "weight_scale is missing"),
    ("modelopt-nvfp4", "pre_quant_scale", "unknown", "pre_quant_scale is not supported"),
    ("ct-fp8", "weight", "floats", "weight_scale is not supported"),
    ("ct-fp8", "weight", "e5m2", "is F8_E5M2, but must be F8_E4M3"),
    ("modelopt-nvfp4", "weight_scale", "bytes", "weight_scale is U8, but must be"),
    ("gptq", "qweight", "floats", "qweight is BF16, but must be I32"),
    ("gptq", "qweight", "short", "qweight has shape [47, 256]; config.json needs [48, 256]"),
    ("awq", "qzeros", "short", "qzeros has shape [2, 32]; config.json needs [3, 32]"),
    ("fp8-blocks", "weight_scale_inv", "transposed", "has shape [3, 2]; config.json needs [2, 3]"),
    ("ct-w4a16", "weight_shape", "255", "says [255, 384]; config.json needs [256, 384]"),
]


@pytest.mark.parametrize(("case", "part", "change", "message"), FAULTS, ids=["-".join(one[:3]) for one in FAULTS])
def test_a_fault_in_a_tensor_is_named(written, case, part, change, message, tmp_path):
    def edit(tensors):
        stored = tensors.pop(f"{DOWN}.{part}", None)
        tensors.update({f"{DOWN}.{part}": CHANGES[change](stored)} if CHANGES[change] else {})

    with pytest.raises(StartupError, match=f"{DOWN}.*{re.escape(message)}"):
        AsyncLLM(edited_copy(written[case].folder, tmp_path, edit), device="cpu")


@pytest.mark.parametrize("case", ["gptq"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dynamic": {"+:.*down.*": {"group_size": 144}}}, "scales fits more than one"),
        ({"group_size": 64}, "scales has shape"),
        ({"bits": 8}, "qweight has shape"),
        ({"checkpoint_format": "gptq_v2"}, "the config says that the weights are symmetric"),
        ({"quant_method": "fp8"}, "is not supported, and the answers would be wrong"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(written, case, changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        AsyncLLM(edited_copy(written[case].folder, tmp_path, settings=lambda one: one.update(changes)), device="cpu")


@pytest.mark.parametrize("case", ["awq"])
def test_a_file_that_is_cut_off(written, case, tmp_path):
    file = edited_copy(written[case].folder, tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"can't read .*model\.safetensors"):
        AsyncLLM(tmp_path, device="cpu")
