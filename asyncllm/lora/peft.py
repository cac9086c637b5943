"""Reads an adapter as PEFT saves it. An option or a tensor that we can't apply as PEFT does raises a `ValueError`."""

import math
import re
from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from asyncllm.checkpoints.files import read_json
from asyncllm.checkpoints.folder import locate
from asyncllm.checkpoints.safetensors import aligned_copy, check_dtype
from asyncllm.lora.targets import HEAD, AdapterWeights, LoraPair, Target, Targets, short_name

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."

# The options of adapter_config.json that we know. Any other must be off, so that an option which PEFT adds later is
# refused instead of ignored.
_APPLIED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_IMPLIED_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config", "corda_config"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # any other changes the base weights
}


def find_adapter(path: str) -> Path:
    """`path` is a folder or a name on the hub. The hub is asked only if its local cache lacks the adapter."""
    return locate(path, CONFIG_FILE, partial(_from_hub, path)).absolute()


def _from_hub(name: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, WEIGHTS_FILE)
    if isinstance(cached, str) and Path(cached).with_name(CONFIG_FILE).exists():
        return Path(cached).parent
    return Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))


def read_adapter(folder: Path, targets: Targets, *, check_base: bool = True) -> tuple[AdapterWeights, bytes]:
    """The adapter's weights, scaled and in the model's dtype, and their digest.

    `check_base` also compares any copy of the embedding or the head in the adapter's file with the model's own.
    """
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise ValueError(f"{folder} has no {name}; only PEFT's safetensors adapters are loaded")
    config = read_json(folder / CONFIG_FILE)
    _check_options(config)
    try:
        # safetensors' default back end, which maps the file, leaks two Python objects for each tensor that is read.
        with safe_open(folder / WEIGHTS_FILE, framework="pt", backend="pread") as file:
            pairs, base_copies = _match_tensors(sorted(file.keys()), targets)
            weights = {
                name: _read_pair(file, module, targets.modules[name], config, targets)
                for name, module in sorted(pairs.items())
            }
            for key, target in base_copies.items() if check_base else ():
                _check_base_copy(file, key, target, targets)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"can't read {folder / WEIGHTS_FILE}: {error}") from error
    digest = sha256()
    for name, pair in weights.items():
        digest.update(f"{name} {len(pair[0])} ".encode())
        for matrix in pair:
            digest.update(matrix.view(torch.uint8).numpy().data)
    return weights, digest.digest()


def _check_options(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if name in _CHOICES:
            supported = value in _CHOICES[name]
        else:
            supported = not value or name in _APPLIED | _IMPLIED_BY_TENSORS | _WITHOUT_EFFECT
        if not supported:
            raise ValueError(f"{CONFIG_FILE}: {name!r} = {value!r:.80} is not supported")


def _pair_keys(module: str, target: Target) -> tuple[str, str]:
    a, b = ("lora_embedding_A", "lora_embedding_B") if target.is_embedding else ("lora_A.weight", "lora_B.weight")
    return f"{PREFIX}{module}.{a}", f"{PREFIX}{module}.{b}"


def _match_tensors(keys: list[str], targets: Targets) -> tuple[dict[str, str], dict[str, Target]]:
    """Match every tensor of the file to a module of the model, or raise.

    The first result gives, by short name, the adapter's own name for each module that it changes. The second gives, by
    key, the copies of the model's embedding and head that PEFT saves when those are targets.
    """
    pairs: dict[str, str] = {}
    base_copies: dict[str, Target] = {}
    left = set(keys)  # the tensors that are not matched yet
    for key in keys:
        module, marker, _ = key.removeprefix(PREFIX).partition(".lora_")
        if not marker:
            module = module.removesuffix(".weight").removesuffix(".base_layer")
        name = short_name(module)
        if not key.startswith(PREFIX) or (target := targets.modules.get(name)) is None:
            continue
        if marker and name not in pairs and left.issuperset(_pair_keys(module, target)):
            pairs[name] = module
            left.difference_update(_pair_keys(module, target))
        elif not marker and (target.is_embedding or name == HEAD):
            base_copies[key] = target
            left.remove(key)
    if left:
        raise ValueError(f"{len(left)} of its tensors match nothing in this model, or lack a half: {sorted(left)[:8]}")
    if not pairs:
        raise ValueError(f"{WEIGHTS_FILE} holds no LoRA tensors")
    return pairs, base_copies


def _read_pair(file: Any, module: str, target: Target, config: Mapping[str, Any], targets: Targets) -> LoraPair:
    rank = _module_setting(config, "r", "rank_pattern", module)
    alpha = _module_setting(config, "lora_alpha", "alpha_pattern", module)
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not abs(alpha) < 2**63:
        raise ValueError(f"{CONFIG_FILE}: r = {rank!r:.40} and lora_alpha = {alpha!r:.40} are not valid for {module}")
    if rank > targets.max_rank:
        raise ValueError(f"{module} has rank {rank}, and max_lora_rank is {targets.max_rank}: raise --max-lora-rank")
    scale = target.scale * alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    a_key, b_key = _pair_keys(module, target)
    a = _checked_slice(file, a_key, rank, target.inputs)[:].to(targets.dtype)
    b = (_checked_slice(file, b_key, target.outputs, rank)[:].float() * scale).to(targets.dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ValueError(f"the tensors of {module} are not finite in {targets.dtype}")
    return a, b


def _module_setting(config: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    """The value of the first of `patterns` that matches the end of the module's name, or else the option `name`."""
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
    except (AttributeError, re.error) as error:
        raise ValueError(f"{CONFIG_FILE}: {patterns} must map regular expressions to numbers") from error
    return config.get(name, 8)


def _check_base_copy(file: Any, key: str, target: Target, targets: Targets) -> None:
    """PEFT would use the saved copy of this weight, and we use the model's own, so the two must be equal."""
    shape = (target.inputs, target.outputs) if target.is_embedding else (target.outputs, target.inputs)
    copy, row = _checked_slice(file, key, *shape), 0
    for slab in targets.source.read(f"{target.stored_as}.weight", shape):
        ours, theirs = (aligned_copy(one).to("cpu", targets.dtype) for one in (slab, copy[row : row + len(slab)]))
        if not torch.equal(ours, theirs):
            raise ValueError(f"tensor {key} differs from the model's own, and only LoRA tensors can be applied")
        row += len(slab)


def _checked_slice(file: Any, key: str, *shape: int) -> Any:
    stored = file.get_slice(key)
    if tuple(stored.get_shape()) != shape:
        raise ValueError(f"tensor {key} has shape {stored.get_shape()}; the model and {CONFIG_FILE} need {list(shape)}")
    check_dtype(key, stored.get_dtype())
    return stored
