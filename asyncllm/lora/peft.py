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
from torch import Tensor

from asyncllm.checkpoints.files import read_json
from asyncllm.checkpoints.folder import locate
from asyncllm.checkpoints.shard import aligned_copy
from asyncllm.checkpoints.source import slabs
from asyncllm.lora.options import CONFIG_FILE, check_options
from asyncllm.lora.targets import AdapterWeights, LoraPair, Target, Targets
from asyncllm.lora.tensors import check_vocabulary, checked_slice, match_tensors, pair_keys
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.host import host_memory

WEIGHTS_FILE = "adapter_model.safetensors"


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
    check_options(config)
    try:
        # safetensors' default back end, which maps the file, leaks two Python objects for each tensor that is read.
        with safe_open(folder / WEIGHTS_FILE, framework="pt", backend="pread") as file:
            matched = match_tensors(sorted(file.keys()), config, targets)
            check_vocabulary(file, matched, targets)
            pairs = {
                name: _read_pair(file, module, targets.modules[name], config, targets)
                for name, module in sorted(matched.pairs.items())
            }
            tables = _read_tables(file, matched.tables, targets)
            for key, target in matched.base_copies.items() if check_base else ():
                _check_base_copy(file, key, target, targets)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"can't read {folder / WEIGHTS_FILE}: {error}") from error
    digest = sha256()
    for name, pair in pairs.items():
        digest.update(f"{name} {len(pair[0])} ".encode())
        for matrix in pair:
            digest.update(matrix.view(torch.uint8).numpy().data)
    for name, table in tables.items():
        digest.update(f"{name} whole ".encode())
        digest.update(table.view(torch.uint8).numpy().data)
    return AdapterWeights(pairs, tables), digest.digest()


def _read_pair(file: Any, module: str, target: Target, config: Mapping[str, Any], targets: Targets) -> LoraPair:
    rank = _module_setting(config, "r", "rank_pattern", module)
    alpha = _module_setting(config, "lora_alpha", "alpha_pattern", module)
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not abs(alpha) < 2**63:
        raise ValueError(f"{CONFIG_FILE}: r = {rank!r:.40} and lora_alpha = {alpha!r:.40} are not valid for {module}")
    if rank > targets.max_rank:
        raise ValueError(f"{module} has rank {rank}, and max_lora_rank is {targets.max_rank}: raise --max-lora-rank")
    scale = target.scale * alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    a_key, b_key = pair_keys(module, target)
    a = checked_slice(file, a_key, rank, target.inputs)[:].to(targets.dtype)
    b = (checked_slice(file, b_key, target.outputs, rank)[:].float() * scale).to(targets.dtype)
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


def _read_tables(file: Any, keys: Mapping[str, str], targets: Targets) -> dict[str, Tensor]:
    """Equal tables become one tensor, so that an embedding and a head that stayed tied take their memory once."""
    if not keys:
        return {}
    if not targets.takes_tables:
        raise ValueError("modules_to_save is supported only on the CPU: for a GPU, merge the adapter into the model")
    # Each table is held twice: as it is read here, and in a slot.
    needed = 2 * len(keys) * math.prod(targets.table_shape) * targets.dtype.itemsize
    if needed > (available := host_memory().available):
        raise ValueError(
            f"too little memory: its modules_to_save need {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} are "
            "available. Lower --max-loras or --max-cpu-loras, or merge the adapter into the model"
        )
    tables: dict[str, Tensor] = {}
    for name, key in sorted(keys.items()):
        stored = checked_slice(file, key, *targets.table_shape)
        table = torch.empty(targets.table_shape, dtype=targets.dtype)
        for first, end in slabs(targets.table_shape):
            table[first:end] = stored[first:end]
            if not table[first:end].isfinite().all():
                raise ValueError(f"tensor {key} is not finite in {targets.dtype}")
        tables[name] = next((one for one in tables.values() if torch.equal(one, table)), table)
    return tables


def _check_base_copy(file: Any, key: str, target: Target, targets: Targets) -> None:
    """PEFT would use the saved copy of this weight, and we use the model's own, so the two must be equal.

    If the model's is quantized, they may differ by what that has lost.
    """
    copy, row = checked_slice(file, key, *targets.table_shape), 0
    table = target.stored_as, *targets.table_shape
    quantized = None if targets.source.has_floats(*table) else targets.source.quantized(*table)
    for slab in targets.source.read(f"{target.stored_as}.weight", targets.table_shape):
        ours, theirs = (aligned_copy(one).to("cpu", targets.dtype) for one in (slab, copy[row : row + len(slab)]))
        if not (could_round_to(theirs, ours, quantized.encoding) if quantized else torch.equal(ours, theirs)):
            raise ValueError(f"tensor {key} differs from the model's own, but is not in modules_to_save")
        row += len(slab)


def could_round_to(original: Tensor, rounded: Tensor, encoding: Encoding) -> bool:
    """Whether each row's typical error is less than the gap between two codes, which its largest weight decides."""
    bits = 5 if encoding.codes == "fp8" else encoding.code_bits  # most of a float's bits go to its range
    original = original.float()
    largest, errors = original.abs().amax(1), (original - rounded).square().mean(1).sqrt()
    largest = largest.clamp(min=largest.mean())  # a row that is nearly 0 may become 0
    return bool((errors <= 1.5 * largest / 2**bits).all())
