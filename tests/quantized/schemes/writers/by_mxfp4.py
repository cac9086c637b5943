import json
import shutil

import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def write(base, folder):
    """gpt-oss's own format. ModelOpt rounds, since `transformers` needs a GPU for that, and the latter decodes."""
    shutil.copytree(base, folder)
    tensors, decoded = load_file(base / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name).transpose(1, 2).contiguous()
        codes, scales = MXFP4QTensor.quantize(weight, block_size=32)
        blocks = tensors[f"{name}_blocks"] = codes._quantized_data.view(*weight.shape[:2], -1, 16)
        scales = tensors[f"{name}_scales"] = scales.view(blocks.shape[:3])
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        assert (decoded[name] - weight.mT).std() < 0.2 * weight.std()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return decoded
