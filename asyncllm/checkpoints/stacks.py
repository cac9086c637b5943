"""One module of each expert, brought to the single encoding that a stack of matrices must have."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from asyncllm.checkpoints.source import WeightSource
from asyncllm.ops.formats.encoding import Encoding, Factor
from asyncllm.ops.formats.stored import NO_BIT, BlockLayout, QuantizedRows, QuantizedWeight
from asyncllm.types.errors import StartupError


def quantized_stack(
    source: WeightSource, module: str, count: int, outputs: int, inputs: int
) -> list[QuantizedWeight] | None:
    """`module` has {} in place of an expert's number. Gives None if the experts are stored as floats."""
    weights = [source.quantized(module.format(index), outputs, inputs) for index in range(count)]
    quantized = [weight for weight in weights if weight]
    if not quantized:
        return None
    # A reader drops zero points that are all in the middle of the codes, as those of an unused expert may be.
    model = next((weight for weight in quantized if isinstance(weight.encoding.zero, Factor)), quantized[0])
    for index, weight in enumerate(weights):
        if weight is None and f"{module.format(index)}.weight" not in source:
            raise StartupError(f"{module.format(index)} is missing from the checkpoint")
        if weight is None or not _fits(weight.encoding, model.encoding):
            other = next(at for at, one in enumerate(weights) if one is model)
            raise StartupError(
                f"{module.format(index)} ({weight.encoding if weight else 'floats'}) is not stored as expert {other} "
                f"is ({model.encoding}): all experts of a layer must be quantized alike"
            )
    return [_with_zero_points(weight, model.encoding) for weight in quantized]


def input_orders(weights: Sequence[QuantizedWeight], inputs: int) -> Tensor | None:
    """A row for each of `weights`, or None if all have their inputs in the usual order."""
    if all(weight.input_order is None for weight in weights):
        return None
    usual = torch.arange(inputs, dtype=torch.int32)
    return torch.stack([usual if weight.input_order is None else weight.input_order for weight in weights])


def _fits(own: Encoding, wanted: Encoding) -> bool:
    lacks_zero_points = isinstance(wanted.zero, Factor) and own.zero == 1 << own.code_bits - 1
    return own == wanted or (lacks_zero_points and replace(wanted, zero=own.zero) == own)


def _with_zero_points(weight: QuantizedWeight, encoding: Encoding) -> QuantizedWeight:
    if weight.encoding == encoding:
        return weight
    return weight._replace(
        encoding=encoding,
        read=lambda: (QuantizedRows(_constant_zeros(rows.layout, encoding), rows.data) for rows in weight.read()),
    )


@cache
def _constant_zeros(layout: BlockLayout, encoding: Encoding) -> BlockLayout:
    """The same bytes, read with zero points: none of their bits is stored, and those of the middle code are flipped."""
    zero = encoding.factors["zero"]
    positions = {**layout.positions, "zero": np.full((zero.per_block, zero.bits), NO_BIT)}
    inverted = {**layout.inverted, "zero": 1 << encoding.code_bits - 1}
    return BlockLayout(f"{layout.name}, with zero points in the middle", encoding, layout.nbytes, positions, inverted)
