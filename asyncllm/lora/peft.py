"""Reads an adapter as PEFT saves it. An option or a tensor that we can't apply as PEFT does raises a `ValueError`."""

import math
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
from asyncllm.lora.experts import count_weights, read_experts
from asyncllm.lora.options import CONFIG_FILE, check_options
from asyncllm.lora.pairs import PairReader
from asyncllm.lora.targets import AdapterWeights, LoraPair, Target, Targets
from asyncllm.lora.tensors import Matched, check_vocabulary, checked_slice, match_tensors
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
            pairs = _read_pairs(PairReader(file, config, targets), matched, targets)
            tables = _read_tables(file, matched.tables, targets)
            for key, target in matched.base_copies.items() if check_base else ():
                _check_base_copy(file, key, target, targets)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"can't read {folder / WEIGHTS_FILE}: {error}") from error
    digest = sha256()
    for name, pair in pairs.items():
        digest.update(f"{name} {pair[0].shape[-2]} ".encode())
        for matrix in pair:
            digest.update(matrix.view(torch.uint8).numpy().data)
    for name, table in tables.items():
        digest.update(f"{name} whole ".encode())
        digest.update(table.view(torch.uint8).numpy().data)
    return AdapterWeights(pairs, tables), digest.digest()


def _read_pairs(reader: PairReader, matched: Matched, targets: Targets) -> dict[str, LoraPair]:
    if left_out := targets.without_slots & {*matched.pairs, *matched.experts}:
        name = min(left_out)
        raise ValueError(
            f"it changes {name}, which has no slot: add {name.rpartition('.')[2]} to --lora-target-modules"
        )
    weights = sum(count_weights(reader, modules, targets.experts[name]) for name, modules in matched.experts.items())
    _check_memory("its pairs for the experts", weights, targets)
    pairs = {name: reader.of_module(module, targets.modules[name]) for name, module in sorted(matched.pairs.items())}
    for name, modules in sorted(matched.experts.items()):
        for projection, pair in sorted(read_experts(reader, modules, targets.experts[name]).items()):
            pairs[f"{name}.{projection}"] = pair
    return pairs


def _check_memory(what: str, weights: int, targets: Targets) -> None:
    """Weights are held as they are read here, and once more in a slot, unless that is on a GPU."""
    needed = (2 if targets.on_cpu else 1) * weights * targets.dtype.itemsize
    if needed and needed > (available := host_memory().available):
        raise ValueError(
            f"too little memory: {what} need {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} are "
            "available. Lower --max-loras or --max-cpu-loras, or merge the adapter into the model"
        )


def _read_tables(file: Any, keys: Mapping[str, str], targets: Targets) -> dict[str, Tensor]:
    """Equal tables become one tensor, so that an embedding and a head that stayed tied take their memory once."""
    if not keys:
        return {}
    if not targets.on_cpu:  # a GPU gives all the memory that is left to the KV pool, and has none for a later table
        raise ValueError("modules_to_save is supported only on the CPU: for a GPU, merge the adapter into the model")
    _check_memory("its modules_to_save", len(keys) * math.prod(targets.table_shape), targets)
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
