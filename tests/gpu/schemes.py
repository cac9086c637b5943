"""Tiny quantized checkpoints with random codes. The packages that write real ones are seldom on a GPU machine.

tests/quantized checks that we read those packages' files rightly. These only take each layout to the device.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.tiny_models import write_tiny_llama

GROUP = 128


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def _scales(size, *shape):
    return (torch.rand(shape) + 0.5) * size


def _awq(outputs, inputs, size):
    groups = inputs // GROUP
    codes = {"qweight": _words(inputs, outputs // 8), "qzeros": _words(groups, outputs // 8)}
    return codes | {"scales": _scales(size / 6, groups, outputs).half()}


def _gptq(outputs, inputs, size):
    """With its inputs in an order of their own."""
    order = {"qweight": _words(inputs // 8, outputs), "g_idx": (torch.randperm(inputs) // GROUP).int()}
    return _awq(outputs, inputs, size) | order


def _fp8(outputs, inputs, size):
    weight = (torch.randn(outputs, inputs) * 64).to(torch.float8_e4m3fn)
    return {"weight": weight, "weight_scale_inv": _scales(size / 64, -(-outputs // GROUP), inputs // GROUP)}


def _packed(outputs, inputs, size):
    scales = _scales(size / 4, outputs, inputs // GROUP).bfloat16()
    return {"weight_packed": _words(outputs, inputs // 8), "weight_scale": scales}


def _nvfp4(outputs, inputs, size):
    scales = _scales(64, outputs, inputs // 16).to(torch.float8_e4m3fn)
    codes = _words(outputs, inputs // 8).view(torch.uint8)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(size / 200)}


_INT4 = {"bits": 4, "group_size": GROUP}
_GROUPS = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}}
# By its method: a scheme's settings, and what makes a module's tensors, for weights of about a given size.
SCHEMES = {
    "awq": (_INT4, _awq),
    "gptq": (_INT4 | {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"}, _gptq),
    "fp8": ({"weight_block_size": [GROUP, GROUP]}, _fp8),
    "compressed-tensors": ({"format": "pack-quantized", "config_groups": _GROUPS}, _packed),
    "modelopt": ({"quant_algo": "NVFP4"}, _nvfp4),
}


def write_scheme(folder, method):
    settings, quantize = SCHEMES[method]
    write_tiny_llama(folder, dtype=torch.float16, hidden_size=256, intermediate_size=512)
    tensors = load_file(folder / "model.safetensors")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            outputs, inputs = tensors.pop(name).shape
            parts = quantize(outputs, inputs, inputs**-0.5)
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save_file(tensors, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")  # the other tensors are still mapped from that
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder
