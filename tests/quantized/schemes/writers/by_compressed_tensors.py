import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# From the parts of a module's name in memory to those in the family's checkpoints.
_PUBLISHED_NAMES = {
    "laguna": {"shared_experts": "shared_expert"},
    "lfm2_moe": {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
}


def write(base, folder, groups, ignore=("lm_head",), shuffle_groups=False):
    """Each of `groups` is a preset's name, its targets, and changes to its settings for weights."""
    multimodal = hasattr(AutoConfig.from_pretrained(base), "vision_config")
    model = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(base)
    _unstack_experts(model)
    schemes = {}
    for index, (preset, targets, changes) in enumerate(groups):
        scheme = schemes[f"group_{index}"] = preset_name_to_scheme(preset, targets)
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump(exclude={"zp_dtype"}) | changes)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in modules.values():
        _calibrate(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    decoded = {name: _decode(module, module.quantization_scheme) for name, module in modules.items()}
    if shuffle_groups:
        decoded = {name: _shuffle(modules[name], weight) for name, weight in decoded.items()}
    model.save_pretrained(folder, max_shard_size="40MB")
    compressor.update_config(folder)
    return {_as_published(name, model.config.model_type): one for name, one in decoded.items()}


def _as_published(module, model_type):
    renamed = _PUBLISHED_NAMES.get(model_type, {})
    return ".".join(renamed.get(part, part) for part in module.split("."))


def _unstack_experts(model):
    """As llm-compressor does, since the package quantizes only linear modules."""

    def linear(weight):
        module = torch.nn.Linear(*reversed(weight.shape), bias=False)
        module.weight = torch.nn.Parameter(weight.clone())
        return module

    for block in [module for module in model.modules() if hasattr(module, "experts")]:
        pairs = zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
        each = (zip(("gate_proj", "up_proj", "down_proj"), (*up.chunk(2), down), strict=True) for up, down in pairs)
        block.experts = torch.nn.ModuleList(torch.nn.ModuleDict({name: linear(w) for name, w in one}) for one in each)


def _calibrate(module, args):
    """llm-compressor's plain observer: the least and the greatest weight of each tile."""
    weight = module.weight
    rows, inputs = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, args.group_size)
    inputs = inputs or weight.shape[1]
    padded = pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    tiles = padded.unflatten(1, (-1, inputs)).unflatten(0, (-1, rows))
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(global_scale := generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, global_scale)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(1)


def _decode(module, scheme):
    """The package decodes to the scales' type, and FP4 to bfloat16. With float32 it rounds nothing."""
    tensors = module.state_dict()
    if "weight_global_scale" in tensors:
        packed = tensors["weight_packed"]
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scales, global_scale = tensors["weight_scale"].float(), tensors["weight_global_scale"]
        return dequantize(values, scales, args=scheme.weights, global_scale=global_scale)
    if tensors["weight_scale"].is_floating_point():
        tensors["weight_scale"] = tensors["weight_scale"].float()
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]


def _shuffle(module, weight):
    """What `actorder: group` wrote, before the package dropped it: each input names its group."""
    args, inputs = module.quantization_scheme.weights, weight.shape[1]
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    codes = unpack_from_int32(module.weight_packed, args.num_bits, weight.shape)
    module.weight_packed.copy_(pack_to_int32(codes[:, order], args.num_bits))
    module.register_buffer("weight_g_idx", (order // args.group_size).int())
    return weight[:, order]
