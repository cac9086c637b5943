import copy

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def write(base, folder, preset, fp8_modules=None):
    model, config = AutoModelForCausalLM.from_pretrained(base), copy.deepcopy(getattr(mtq, preset))
    if fp8_modules:
        config["quant_cfg"].append({"quantizer_name": fp8_modules, "cfg": {"num_bits": (4, 3), "axis": None}})
    shapes = {name.removesuffix(".weight"): one.shape for name, one in load_file(base / "model.safetensors").items()}
    mtq.quantize(model, config, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: _decode(tensors, name, shape) for name, shape in shapes.items() if f"{name}.weight_scale" in tensors}


def _decode(tensors, name, shape):
    codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
    kind, arguments = INT8QTensor if codes.dtype == torch.int8 else FP8QTensor, {}
    if (global_scale := tensors.get(f"{name}.weight_scale_2")) is not None:
        kind, arguments = NVFP4QTensor, {"double_scale": global_scale, "block_sizes": {-1: 16}}
    elif codes.dtype == torch.uint8:
        kind, scale, arguments = MXFP4QTensor, scale.reshape(-1, 1), {"block_sizes": {-1: 32}}
    elif scale.dtype == torch.uint8:
        kind = MXFP8QTensor
    elif scale.dim() > 1:
        scale, arguments = scale.view(len(scale), -1), {"block_sizes": {-1: 128, -2: 128}}
    else:
        scale = scale.view(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **arguments)
