import copy
import json

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round.utils.bit_packing import pack_bitstream, unpack_bitstream
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer


def write(base, folder, export, shuffle_groups=False, **settings):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, low_cpu_mem_usage=False, **settings)
    model, _ = rounder.quantize_and_save(str(folder.with_suffix(".export")), format=export)
    next(folder.with_suffix(".export").rglob("config.json")).parent.rename(folder)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "qweight")}
    decoded = {name: _decode(module) for name, module in modules.items()}
    if shuffle_groups:
        decoded = {name: _shuffle(modules[name], weight) for name, weight in decoded.items()}
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["desc_act"] = True
        model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
    return decoded


def _decode(module, with_groups=False):
    if isinstance(module, WQLinear_GEMM):
        return dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), module.w_bit, module.group_size).T
    module = copy.deepcopy(module)
    module.scales, module.bias = module.scales.float(), None
    inputs = module.infeatures
    if not with_groups:  # then it takes only whole groups
        module._buffers.pop("g_idx", None)
        module.qweight = pad(module.qweight, (0, 0, 0, -inputs % module.group_size * module.bits // 32))
    return module(torch.eye(inputs, len(module.qweight) * 32 // module.bits)).T


def _shuffle(module, weight):
    """auto-round chooses no order of inputs itself. It follows one only in a matrix that is no taller than wide."""
    order = torch.randperm(module.infeatures, generator=torch.Generator().manual_seed(module.infeatures))
    module.qweight = pack_bitstream(unpack_bitstream(module.qweight, module.bits, dim=0)[order], module.bits, dim=0)
    module.g_idx = module.g_idx[order]
    assert module.outfeatures > module.infeatures or torch.equal(_decode(module, with_groups=True), weight[:, order])
    return weight[:, order]
