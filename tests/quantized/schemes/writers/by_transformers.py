from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def write(base, folder, **settings):
    """`from_pretrained` wants a GPU for this, so its steps are called one by one."""
    config, tensors, decoded = AutoConfig.from_pretrained(base), load_file(base / "model.safetensors"), {}
    config.quantization_config = FineGrainedFP8Config(**settings)
    config.save_pretrained(folder)
    quantizer = SimpleNamespace(quantization_config=config.quantization_config)
    for name in [
        name for name in tensors if name.endswith(("proj.weight", "experts.gate_up_proj", "experts.down_proj"))
    ]:
        tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            weight = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], scales, torch.float32)
            decoded[name.removesuffix(".weight")] = weight
    save_file(tensors, folder / "model.safetensors")
    return decoded
