"""Matches each tensor of an adapter's file to a module of the model, and checks its shape."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.checkpoints.safetensors import check_dtype
from asyncllm.lora.options import CONFIG_FILE
from asyncllm.lora.targets import HEAD, Target, Targets, short_name

PREFIX = "base_model.model."
_MERGE = "merge the adapter into the model"


# A short name that belongs to a layer's experts: one projection of one of them, or PEFT's wrapper of a stacked tensor.
_IN_EXPERTS = re.compile(r"(.*\.experts)(?:\.([0-9]{1,9})\.(\w+)|(?:\.base_layer)*)")


class ExpertModule(NamedTuple):
    name: str  # the adapter's own
    expert: int | None  # None if it is for a stacked tensor, and so for all of them
    projection: str  # of that expert


class Matched(NamedTuple):
    pairs: dict[str, str]  # by short name: the adapter's own name for each module that has an A and a B
    experts: dict[str, list[ExpertModule]]  # by the short name of a layer's experts: those that have an A and a B
    tables: dict[str, str]  # by short name: the key of the embedding or head that replaces the model's
    base_copies: dict[str, Target]  # by key: the copies of the model's own embedding and head that PEFT saves


def pair_keys(module: str, is_embedding: bool = False) -> tuple[str, str]:
    a, b = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
    return f"{PREFIX}{module}.{a}", f"{PREFIX}{module}.{b}"


def match_tensors(keys: list[str], config: Mapping[str, Any], targets: Targets) -> Matched:
    """Raises unless every tensor has a use, or belongs to a part of the model that text never passes through."""
    matched, saved = Matched({}, {}, {}, {}), _saved_tables(config, targets)
    keys = [key for key in keys if not short_name(key.removeprefix(PREFIX)).startswith(targets.unused_modules)]
    left = set(keys)  # the tensors that are not matched yet
    for key in keys:
        module, marker, _ = key.removeprefix(PREFIX).partition(".lora_")
        wrapper = ""
        if not marker:
            module, wrapper = _unwrapped(module.removesuffix(".weight"))
        name = short_name(module)
        if marker and left.issuperset(pair_keys(module)) and (found := _in_experts(module, targets)):
            matched.experts.setdefault(found[0], []).append(found[1])
            left.difference_update(pair_keys(module))
        if not key.startswith(PREFIX) or (target := targets.modules.get(name)) is None:
            continue
        halves = pair_keys(module, target.is_embedding)
        if marker and name not in {*matched.pairs, *saved} and left.issuperset(halves):
            matched.pairs[name] = module
            left.difference_update(halves)
        elif not marker and name in saved and not wrapper and name not in matched.tables:
            matched.tables[name] = key
            left.remove(key)
        elif not marker and name in saved and wrapper in ("original_module", "modules_to_save"):
            left.remove(key)  # PEFT saves these beside the trained table, and computes with neither
        elif not marker and name not in saved and name in (targets.embedding, HEAD) and wrapper in ("", "base_layer"):
            matched.base_copies[key] = target
            left.remove(key)
    if left:
        hint = f"; modules_to_save can hold only the embedding and the head: {_MERGE}"
        message = f"{len(left)} of its tensors match nothing in this model, or lack a half: {sorted(left)[:8]}"
        raise ValueError(message + (hint if config.get("modules_to_save") else ""))
    if missing := saved - matched.tables.keys():
        raise ValueError(f"modules_to_save covers {min(missing)}, but the adapter has no such tensor")
    if _ties(config, targets) and (targets.embedding in matched.pairs) != (HEAD in matched.pairs):
        raise ValueError("ensure_weight_tying needs LoRA tensors for both the embedding and the head, or for neither")
    if not (matched.pairs or matched.experts or matched.tables):
        raise ValueError("it holds no LoRA tensors for the text model")
    return matched


def checked_slice(file: Any, key: str, *shape: int) -> Any:
    stored = file.get_slice(key)
    if tuple(stored.get_shape()) != shape:
        raise ValueError(f"tensor {key} has shape {stored.get_shape()}; the model and {CONFIG_FILE} need {list(shape)}")
    check_dtype(key, stored.get_dtype())
    return stored


def check_vocabulary(file: Any, matched: Matched, targets: Targets) -> None:
    vocab_size, hidden_size = targets.table_shape
    for key in (*matched.tables.values(), *matched.base_copies):
        shape = file.get_slice(key).get_shape()
        if shape[1:] == [hidden_size] and shape[0] != vocab_size:
            raise ValueError(
                f"tensor {key} has shape {shape}, so the vocabulary was resized from the model's {vocab_size} tokens: "
                f"{_MERGE}, and serve that with its tokenizer"
            )


def _in_experts(module: str, targets: Targets) -> tuple[str, ExpertModule] | None:
    """The short name of the experts that a module belongs to, and its place among them."""
    if not (match := _IN_EXPERTS.fullmatch(short_name(module))) or match[1] not in targets.experts:
        return None
    (name, index, projection), target = match.groups(), targets.experts[match[1]]
    if index is None:
        return name, ExpertModule(module, None, "")
    exists = int(index) < target.experts and projection in target.projections
    return (name, ExpertModule(module, int(index), projection)) if exists else None


def _unwrapped(module: str) -> tuple[str, str]:
    """A module's name, and the name under which one of PEFT's wrappers holds it, if one does."""
    outer, _, inner = module.rpartition(".")
    return (outer, inner) if inner in ("base_layer", "original_module", "modules_to_save") else (module, "")


def _saved_tables(config: Mapping[str, Any], targets: Targets) -> set[str]:
    """Which of the embedding and the head were trained whole. Training one unties it from the other."""
    listed = {name.rpartition(".")[2] for name in config.get("modules_to_save") or ()}
    saved = listed & {targets.embedding, HEAD}
    return {targets.embedding, HEAD} if saved and _ties(config, targets) else saved


def _ties(config: Mapping[str, Any], targets: Targets) -> bool:
    is_tied = targets.modules[HEAD].stored_as == targets.modules[targets.embedding].stored_as
    return is_tied and bool(config.get("ensure_weight_tying"))
