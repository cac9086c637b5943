"""What all schemes share: finding a module's variant, and joining its codes with its scales and zero points."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from asyncllm.checkpoints.schemes.scheme import Variant
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.checkpoints.source import slabs
from asyncllm.ops.formats.encoding import BLOCK, Encoding, Factor
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight, join_parts

_SCALE_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F8_E4M3": "e4m3"}
_SCALE_TYPES |= {"F8_E8M0": "e8m0", "U8": "e8m0"}


class Assembly:
    """A reader makes one, sets what else its module has, and calls `finish`."""

    def __init__(
        self, module: ModuleTensors, variants: Sequence[Variant], scales: str, *, transposed: bool = False
    ) -> None:
        """`variants` are those that the codes fit. `scales` names that tensor, whose shape decides among them."""
        self._module, self._scales, self._transposed = module, scales, transposed
        fitting = self._find_fitting(variants)
        self.variant = fitting[0]
        self.needs_zeros = not any(variant.symmetric for variant in fitting)
        self.allows_zeros = not all(variant.symmetric for variant in fitting)
        self.grid = self.variant.grid(module.outputs, module.inputs)
        self._tile_rows, self._tile_inputs = self.variant.tile(module.outputs, module.inputs)
        rows, tile = module.shared_rows(scales), self.variant.rows
        if rows and tile > 1 and (rows.step or module.outputs % tile):
            raise module.refusal(scales, "has blocks that hold rows of both the gate and the up projection")
        # Bytes stand for powers of two only in the MX formats.
        is_mx = self.variant.label.startswith("MX")
        module.expect(scales, [dtype for dtype in _SCALE_TYPES if is_mx or dtype != "U8"])
        self.middle = 1 << self.variant.bits - 1 if self.variant.codes.startswith("int") else 0
        self.global_scale: Tensor | None = None  # float32 [1, 1]
        self.input_order: Tensor | None = None
        self._zeros: Tensor | None = None

    def set_zeros(self, part: str, zeros: Tensor) -> None:
        """`zeros` is uint8, in the shape of `grid`. They take no memory if all are in the middle of the codes."""
        if (zeros == self.middle).all():
            return
        if not self.allows_zeros:
            raise self._module.refusal(part, "has zero points, but the config says that the weights are symmetric")
        self._zeros = zeros

    def set_groups(self, part: str) -> None:
        """`part` gives each input's group. If that sets `input_order`, the codes must come in that order."""
        module = self._module
        module.expect(part, ("I32", "I64"), (module.inputs,))
        groups, order = module.read(part).sort(stable=True)
        if not torch.equal(groups.long(), torch.arange(module.inputs) // self._tile_inputs):
            raise module.refusal(part, f"must put {self._tile_inputs} inputs in each group")
        if not torch.equal(order, torch.arange(module.inputs)):
            self.input_order = order.to(torch.int32)

    def finish(self, read_codes: Callable[[slice], Tensor], stride: int) -> QuantizedWeight:
        """`read_codes` gives those rows, with a code every `stride` bits."""
        module, zeros, global_scale = self._module, self._zeros, self.global_scale
        span = BLOCK if self.grid[1] == 1 else math.gcd(self._tile_inputs, BLOCK)
        encoding = Encoding(
            self.variant.codes,
            Factor(_SCALE_TYPES[module.dtype(self._scales)], span),
            block_scale=None if global_scale is None else "float32",
            zero=self.middle if zeros is None else Factor("uint4" if self.variant.bits <= 4 else "uint8", span),
        )

        def read() -> Iterator[QuantizedRows]:
            scales = module.read(self._scales)
            scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales  # torch has few ops for 8-bit floats
            grids = {"scale": scales.T if self._transposed else scales.view(self.grid), "zero": zeros}
            columns = torch.arange(0, module.inputs, span) // self._tile_inputs
            for first, end in slabs((module.outputs, module.inputs)):
                rows = torch.arange(first, end) // self._tile_rows
                factors = {name: grid[rows] for name, grid in grids.items() if grid is not None}
                if len(columns) > self.grid[1]:
                    factors = {name: factor[:, columns] for name, factor in factors.items()}
                if global_scale is not None:
                    factors["block_scale"] = global_scale.expand(end - first, -(-module.inputs // BLOCK))
                yield join_parts(encoding, read_codes(slice(first, end)), stride, **factors)

        return QuantizedWeight(encoding, read, self.input_order)

    def _find_fitting(self, variants: Sequence[Variant]) -> list[Variant]:
        """They may differ only in whether they are symmetric."""
        module, size = self._module, (self._module.outputs, self._module.inputs)
        shapes = {variant: self._scale_shapes(*variant.grid(*size)) for variant in variants}
        module.expect(self._scales, _SCALE_TYPES, *(shape for own in shapes.values() for shape in own))
        fitting = [variant for variant, own in shapes.items() if module.shape(self._scales) in own]
        if len({(variant.codes, variant.tile(*size)) for variant in fitting}) > 1:
            raise module.refusal(self._scales, "fits more than one of the config's sizes of codes and groups")
        return fitting

    def _scale_shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        """Writers leave out dimensions of size 1, and ModelOpt adds one for the inside of each side of a tile."""
        if self._transposed:
            return [(columns, rows)]
        shorter: list[tuple[int, ...]] = [] if columns > 1 else [(rows,)] if rows > 1 else [(1,), ()]
        return [(rows, columns), *shorter, (rows, 1, columns, 1)]
