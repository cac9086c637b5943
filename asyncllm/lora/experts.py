"""Reads an adapter's tensors for one layer's experts, in either of PEFT's layouts.

Where each expert is a module, as in `transformers` 4, each of its projections has a pair. Where the experts are two
stacked tensors, `target_parameters` gives each tensor one pair, which holds all the experts' ranks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from asyncllm.lora.pairs import PairReader
from asyncllm.lora.targets import DOWN, GATE, UP, ExpertsTarget, LoraPair, Target
from asyncllm.lora.tensors import ExpertModule, pair_keys

_SWAPPING_VERSIONS = re.compile(r"0\.1[78]\.\d+")  # of PEFT. They took a stacked tensor's outputs for its inputs


def read_experts(reader: PairReader, modules: Sequence[ExpertModule], target: ExpertsTarget) -> dict[str, LoraPair]:
    """For each projection that the adapter changes: A of `[experts, rank, inputs]`, B of `[experts, outputs, rank]`."""
    own: dict[str, dict[int, LoraPair]] = defaultdict(dict)
    stacked: list[tuple[str, LoraPair]] = []
    for module, expert, projection in modules:
        if expert is None:
            stacked += _read_stacked(reader, module, target)
        elif expert in own[projection]:
            raise ValueError(f"{module} has a second pair, under another name")
        else:
            own[projection][expert] = reader.of_module(module, target.projections[projection])
    found = [*stacked, *((projection, _stack(pairs, target.experts)) for projection, pairs in own.items())]
    if len(pairs := dict(found)) < len(found):
        raise ValueError(f"it has two pairs for one projection of the experts, at {modules[0].name}")
    return pairs


def count_weights(reader: PairReader, modules: Sequence[ExpertModule], target: ExpertsTarget) -> int:
    """About how many `read_experts` will give. Every expert gets a pair as large as the largest that any has."""
    stacked, largest = 0, defaultdict[str, int](int)
    for module, expert, projection in modules:
        weights = sum(math.prod(reader.file.get_slice(key).get_shape()) for key in pair_keys(module))
        if expert is None:
            stacked += weights
        else:
            largest[projection] = max(largest[projection], weights)
    return stacked + target.experts * sum(largest.values())


def _stack(pairs: Mapping[int, LoraPair], count: int) -> LoraPair:
    """Zeros stand in for an expert that has no pair, and fill up one whose rank is lower than the others'."""
    a, b = max(pairs.values(), key=lambda pair: len(pair[0]))
    all_a, all_b = a.new_zeros(count, *a.shape), b.new_zeros(count, *b.shape)
    for index, (a, b) in pairs.items():
        all_a[index, : len(a)], all_b[index, :, : len(a)] = a, b
    return all_a, all_b


def _read_stacked(reader: PairReader, module: str, target: ExpertsTarget) -> Iterator[tuple[str, LoraPair]]:
    parameter, shape = _find_parameter(reader, module, target)
    a, b = reader.read(module, f"{module.replace('.base_layer', '')}.{parameter}", shape, target.experts)
    # A's rows run expert by expert, but B's columns run rank by rank.
    a, b = a.view(target.experts, -1, shape.inputs), b.view(shape.outputs, -1, target.experts).permute(2, 0, 1)
    if parameter == DOWN:
        yield DOWN, (a, b.contiguous())
    else:
        gate, up = (b[:, 0::2], b[:, 1::2]) if target.gpt_oss_layout else b.chunk(2, dim=1)
        yield from ((GATE, (a, gate.contiguous())), (UP, (a, up.contiguous())))


def _find_parameter(reader: PairReader, module: str, target: ExpertsTarget) -> tuple[str, Target]:
    """The keys only say how deep PEFT's wrappers were nested, so it is the shape that tells which tensor is meant."""
    gate = target.projections[GATE]
    parameters = {"gate_up_proj": gate._replace(outputs=2 * gate.outputs), DOWN: target.projections[DOWN]}
    by_shape = {(one.inputs, one.outputs): name for name, one in parameters.items()}
    a, b = (reader.file.get_slice(key).get_shape() for key in pair_keys(module))
    shape = (*a[1:], *b[:1])
    is_old = _SWAPPING_VERSIONS.fullmatch(str(reader.config.get("peft_version")))
    if not target.gpt_oss_layout and shape[::-1] in by_shape and (is_old or shape not in by_shape):
        raise ValueError(
            f"{module} has A and B swapped, as PEFT saved them for stacked experts before 0.19: merge the adapter "
            "into the model with the version that trained it"
        )
    if shape not in by_shape:
        raise ValueError(
            f"{module} has an A of {a} and a B of {b}, which fit neither gate_up_proj nor down_proj. The experts' "
            "other tensors, such as biases, can't be adapted"
        )
    return by_shape[shape], parameters[by_shape[shape]]
