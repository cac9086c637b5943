"""Moves weights from a checkpoint into a back end, and digests them on the way.

The digest is part of every stored chunk's key. It takes the tensors in the order that they are read, so a change to
that order would orphan all stored KV of the model.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Self

import torch
import xxhash
from torch import Tensor

from asyncllm.checkpoints.shard import aligned
from asyncllm.checkpoints.source import WeightSource
from asyncllm.checkpoints.stacks import input_orders, quantized_stack
from asyncllm.models.rope import Rope, for_context, rope_table
from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.formats.stored import QuantizedWeight
from asyncllm.ops.operands import FusedMatrix, FusedStack, Matrix, MatrixStack
from asyncllm.types.errors import StartupError
from asyncllm.types.heap import release_freed_memory

# Freed slabs leave gaps between quantized matrices, which add about 15% to their memory. The gaps are given back each
# time that this many bytes have been loaded, and no more often, since the next slabs must then get new pages.
RELEASE_EVERY = 256 << 20


class MatrixSpec(NamedTuple):
    """Modules that read the same input are stacked into one matrix, so that one product serves them all."""

    modules: tuple[str, ...]  # one for each of `outputs`, or a single one that the checkpoint has already stacked
    outputs: tuple[int, ...]
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    stacked: int = 0  # if not 0, it is a stack of this many, and each module's name has {} in place of its number

    @property
    def elements(self) -> int:
        return max(self.stacked, 1) * sum(self.outputs) * self.inputs


class Loader:
    def __init__(
        self,
        source: WeightSource,
        ops: Ops,
        context: int,
        digest: xxhash.xxh3_128 | None = None,
        advance: Callable[[int], None] = lambda elements: None,
        format_of: Callable[[str], str] = lambda module: PLAIN,
    ) -> None:
        """`advance` is told how many more matrix elements have been loaded, for a progress bar.

        `format_of` is given a module's name in the checkpoint, and names the format to keep its float weights in.
        """
        self.source = source
        self.ops = ops
        self.modules: dict[FusedMatrix, dict[str, int]] = {}  # the name and outputs of each module in a matrix
        self.stacked_modules: dict[FusedStack, dict[str, int]] = {}  # likewise, with {} in each name
        self.routers: dict[Matrix, str] = {}  # the name of each router's module
        self._context, self._digest, self._advance, self._format_of = context, digest, advance, format_of
        self._rope_tables: list[tuple[Rope, Tensor]] = []
        self._since_release = 0

    @property
    def weight_bytes(self) -> int:
        return _nbytes(self.modules) + _nbytes(self.stacked_modules)

    @property
    def stacked_weight_size(self) -> float:
        """The bytes of a weight in a stack, over those of any other. Often only the experts are quantized."""
        others = sum(one.outputs * one.inputs for one in self.modules)
        stacked = sum(len(one.segments[0]) * one.outputs * one.inputs for one in self.stacked_modules)
        return _nbytes(self.stacked_modules) * others / (stacked * _nbytes(self.modules)) if stacked else 1

    def reading(self, source: WeightSource) -> Self:
        """A loader that takes its tensors from another source, and shares all else with this one."""
        other = copy(self)
        other.source = source
        return other

    def vector(self, name: str, size: int) -> Tensor:
        return torch.cat([slab.to(self.ops.device, torch.float32, copy=True) for slab in self._read(name, size)])

    def unrounded(self, name: str, *shape: int) -> Tensor:
        """A small tensor in float32, with every bit that the checkpoint has, whatever the model's dtype or format."""
        read = self._read(name, *shape, dtype=torch.float32)
        tensor = torch.cat([slab.to(self.ops.device, copy=True) for slab in read])
        self._advance(tensor.numel() if shape[1:] else 0)
        return tensor

    def matrix(self, spec: MatrixSpec, prefix: str = "") -> FusedMatrix:
        sizes = spec.outputs if len(spec.modules) > 1 else [sum(spec.outputs)]
        modules = {prefix + module: size for module, size in zip(spec.modules, sizes, strict=True)}
        quantized = {module: self.source.quantized(module, size, spec.inputs) for module, size in modules.items()}

        def storage(module: str) -> object:
            if (weight := quantized[module]) is None:
                return self._format_of(module)
            return weight.encoding, None if weight.input_order is None else weight.input_order.tolist()

        segments = []
        for _, group in groupby(modules, storage):
            run = {module: modules[module] for module in group}
            if weights := {module: weight for module in run if (weight := quantized[module])}:
                segments.append(self._load_quantized(weights, sum(run.values()), spec.inputs))
            else:
                segments.append(self._load_floats(spec, run))
        if spec.bias:  # the digest must take all the weights first, and then the biases
            bias = torch.cat([self.vector(f"{module}.bias", outputs) for module, outputs in modules.items()])
            biases = bias.split([segment.outputs for segment in segments])
            segments = [replace(segment, bias=own) for segment, own in zip(segments, biases, strict=True)]
        matrix = FusedMatrix(segments)
        self.modules[matrix] = modules
        return matrix

    def stack(self, spec: MatrixSpec, prefix: str = "") -> FusedStack:
        """The source is asked for each module by its own name, so any format that serves a matrix serves a stack."""
        modules = {prefix + module: size for module, size in zip(spec.modules, spec.outputs, strict=True)}
        quantized = {
            module: quantized_stack(self.source, module, spec.stacked, size, spec.inputs)
            for module, size in modules.items()
        }

        def storage(module: str) -> object:
            if (weights := quantized[module]) is None:
                return self._format_of(module.format(0))
            return weights[0].encoding, [_order_bytes(weight) for weight in weights]

        segments = []
        for _, group in groupby(modules, storage):
            run = {module: modules[module] for module in group}
            if weights := {module: own for module in run if (own := quantized[module])}:
                segment = self._load_quantized_stack(weights, sum(run.values()), spec.inputs)
            else:
                segment = self._load_float_stack(spec, run)
            if spec.bias:
                biases = [self.vector(f"{one.format(at)}.bias", run[one]) for at in range(spec.stacked) for one in run]
                segment = replace(segment, bias=torch.cat(biases).view(spec.stacked, -1))
            segments.append(segment)
        stack = FusedStack(segments)
        self.stacked_modules[stack] = modules
        return stack

    def rope_table(self, rope: Rope) -> Tensor:
        """Layers with the same settings share one table."""
        for known, table in self._rope_tables:
            if known == rope:
                return table
        table = torch.from_numpy(rope_table(for_context(rope, self._context), self._context)).to(self.ops.device)
        self._rope_tables.append((rope, table))
        return table

    def equal(self, first: str, second: str, outputs: int, inputs: int) -> bool:
        """Whether two modules have the same float weights."""
        if not all(self.source.has_floats(module, outputs, inputs) for module in (first, second)):
            return False
        return all(map(torch.equal, *(self._read(f"{module}.weight", outputs, inputs) for module in (first, second))))

    def _load_floats(self, spec: MatrixSpec, modules: dict[str, int]) -> Matrix:
        matrix = self.ops.new_matrix(sum(modules.values()), spec.inputs, self._format_of(next(iter(modules))))
        self._fill_floats(matrix, spec, modules)
        return matrix

    def _load_float_stack(self, spec: MatrixSpec, modules: dict[str, int]) -> MatrixStack:
        stored = self.ops.find_format(self._format_of(next(iter(modules)).format(0)))
        stack = self.ops.new_stack(spec.stacked, sum(modules.values()), spec.inputs, stored)
        for index in range(spec.stacked):
            self._fill_floats(stack[index], spec, {module.format(index): size for module, size in modules.items()})
        return stack

    def _fill_floats(self, matrix: Matrix, spec: MatrixSpec, modules: dict[str, int]) -> None:
        row = 0
        for module, outputs in modules.items():
            slabs: Iterable[Tensor] = self._read(f"{module}.weight", outputs, spec.inputs)
            if spec.transposed:
                slabs = [torch.cat(list(self._read(f"{module}.weight", spec.inputs, outputs))).T.contiguous()]
            for slab in slabs:
                self.ops.fill_matrix(matrix, row, slab)
                row += len(slab)
                self._advance(slab.numel())

    def _load_quantized(self, weights: dict[str, QuantizedWeight], outputs: int, inputs: int) -> Matrix:
        encoding, _, input_order = next(iter(weights.values()))
        self._prepare(encoding, None if input_order is None else input_order.tolist())
        matrix = self.ops.new_quantized(outputs, inputs, encoding, input_order)
        self._fill_quantized(matrix, weights)
        return matrix

    def _load_quantized_stack(
        self, weights: dict[str, list[QuantizedWeight]], outputs: int, inputs: int
    ) -> MatrixStack:
        first = next(iter(weights.values()))
        self._prepare(first[0].encoding, xxhash.xxh3_128_hexdigest(b";".join(map(_order_bytes, first))))
        stack = self.ops.new_stack(len(first), outputs, inputs, Packed(first[0].encoding), input_orders(first, inputs))
        for index in range(len(stack)):
            self._fill_quantized(stack[index], {module.format(index): own[index] for module, own in weights.items()})
        return stack

    def _prepare(self, encoding: Encoding, order: object) -> None:
        """Ready the back end for an encoding, and digest all that decides its products other than the weights."""
        self.ops.prepare_encoding(encoding)
        if self._digest:
            self._digest.update(f"{encoding}; {self.ops.describe_input_rounding(encoding)}; {order}".encode())

    def _fill_quantized(self, matrix: Matrix, weights: dict[str, QuantizedWeight]) -> None:
        row = 0
        for weight in weights.values():
            for index, rows in enumerate(weight.read()):
                if self._digest:
                    self._digest.update(b"" if index else rows.layout.name.encode())
                    self._digest.update(rows.data.cpu().contiguous().numpy().data)
                self.ops.fill_quantized(matrix, row, rows)
                row += len(rows.data)
                self._advance(len(rows.data) * matrix.inputs)
        if isinstance(matrix.format, Packed) and not matrix.format.has_finite_factors(matrix.data):
            raise StartupError(f"{' or '.join(weights)} has a scale that is not finite: the checkpoint is damaged")
        self._since_release += matrix.data.nbytes
        if self._since_release >= RELEASE_EVERY:
            self._since_release = 0
            release_freed_memory()

    def _read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
        dtype = dtype or (torch.float32 if len(shape) == 1 and self.source.keeps_vectors else self.ops.dtype)
        for slab in self.source.read(name, shape):
            slab = aligned(slab).to(dtype)
            if self._digest:
                self._digest.update(slab.cpu().view(torch.uint8).numpy().data)
            yield slab


def _nbytes(fused: Iterable[FusedMatrix | FusedStack]) -> int:
    return sum(segment.data.nbytes for one in fused for segment in one.segments)


def _order_bytes(weight: QuantizedWeight) -> bytes:
    return b"" if weight.input_order is None else weight.input_order.cpu().numpy().tobytes()
