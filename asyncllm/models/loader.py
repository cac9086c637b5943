"""Moves weights from a checkpoint into a back end, and digests them on the way.

The digest is part of every stored chunk's key. It takes the tensors in the order that they are read, so a change to
that order would orphan all stored KV of the model. It takes them whole, whatever share of them this rank keeps.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple, Self

import torch
import xxhash
from torch import Tensor

from asyncllm.checkpoints.shard import aligned
from asyncllm.checkpoints.source import WeightSource
from asyncllm.checkpoints.stacks import input_orders, quantized_stack
from asyncllm.models.rope import Rope, for_context, rope_table
from asyncllm.models.shares import WHOLE, Share
from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.encoding import BLOCK, Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight
from asyncllm.ops.operands import FusedMatrix, FusedStack, Matrix, MatrixStack
from asyncllm.ops.rank_group import ALONE, RankGroup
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
    share: Share = WHOLE  # what this rank keeps. All other fields describe the whole

    @property
    def elements(self) -> int:
        return max(self.stacked, 1) * sum(self.outputs) * self.inputs

    def shared_out(self, ranks: RankGroup) -> "MatrixSpec":
        """Each rank keeps its share of each of `outputs`."""
        return self._replace(share=Share.of_each(ranks, self.outputs))


class Loader:
    def __init__(
        self,
        source: WeightSource,
        ops: Ops,
        context: int,
        digest: xxhash.xxh3_128 | None = None,
        advance: Callable[[int], None] = lambda elements: None,
        format_of: Callable[[str], str] = lambda module: PLAIN,
        ranks: RankGroup = ALONE,
    ) -> None:
        """`advance` is told how many more matrix elements have been loaded, for a progress bar.

        `format_of` is given a module's name in the checkpoint, and names the format to keep its float weights in.
        """
        self.source = source
        self.ops = ops
        self.ranks = ranks
        self.modules: dict[FusedMatrix, dict[str, int]] = {}  # the name and outputs of each module in a matrix
        self.stacked_modules: dict[FusedStack, dict[str, int]] = {}  # likewise, with {} in each name
        self.shares: dict[FusedMatrix | FusedStack, Share] = {}
        # Of a row in every slab. That is cheap enough for each rank, and tells one fine-tune from another.
        self.fingerprint = xxhash.xxh3_64()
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

    def split_projections(self, prefix: str, *specs: MatrixSpec) -> list[MatrixSpec]:
        """Share out projections whose results are added up, all in the same one of the two ways of `shares.py`."""
        if self.ranks.size == 1 or self.ops.exact or not all(self._has_separable_inputs(one, prefix) for one in specs):
            return [spec.shared_out(self.ranks) for spec in specs]
        return [spec._replace(share=Share(inputs=self.ranks.share(spec.inputs))) for spec in specs]

    def projection(self, spec: MatrixSpec, prefix: str) -> FusedMatrix:
        """A matrix that leads from a part's own activations back to the residual stream."""
        return self.matrix(self.split_projections(prefix, spec)[0], prefix)

    def matrix(self, spec: MatrixSpec, prefix: str = "") -> FusedMatrix:
        sizes = spec.outputs if len(spec.modules) > 1 else [sum(spec.outputs)]
        modules = {prefix + module: size for module, size in zip(spec.modules, sizes, strict=True)}
        quantized = {module: self.source.quantized(module, size, spec.inputs) for module, size in modules.items()}

        def storage(module: str) -> object:
            if (weight := quantized[module]) is None:
                return self._format_of(module)
            return weight.encoding, None if weight.input_order is None else weight.input_order.tolist()

        segments = []
        for run, own in _runs(spec, modules, storage):
            if weights := {module: weight for module in run if (weight := quantized[module])}:
                segments.append(self._load_quantized(own, weights))
            else:
                segments.append(self._load_floats(own, run))
        if spec.bias:  # the digest must take all the weights first, and then the biases
            bias = torch.cat([self.vector(f"{module}.bias", outputs) for module, outputs in modules.items()])
            biases = self._own_bias(bias, spec.share).split([segment.outputs for segment in segments])
            segments = [replace(segment, bias=own) for segment, own in zip(segments, biases, strict=True)]
        matrix = FusedMatrix(segments)
        self.modules[matrix], self.shares[matrix] = modules, spec.share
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
        for run, own in _runs(spec, modules, storage):
            if weights := {module: members for module in run if (members := quantized[module])}:
                segment = self._load_quantized_stack(own, weights)
            else:
                segment = self._load_float_stack(own, run)
            if spec.bias:
                biases = [self.vector(f"{one.format(at)}.bias", run[one]) for at in range(spec.stacked) for one in run]
                segment = replace(segment, bias=self._own_bias(torch.cat(biases).view(spec.stacked, -1), own.share))
            segments.append(segment)
        stack = FusedStack(segments)
        self.stacked_modules[stack], self.shares[stack] = modules, spec.share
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

    def _has_separable_inputs(self, spec: MatrixSpec, prefix: str) -> bool:
        """Quantized rows can be cut only between blocks, and only if their inputs are in the usual order."""
        (module,), (outputs,) = spec.modules, spec.outputs
        names = [(prefix + module).format(member) for member in range(spec.stacked or 1)]
        weights = [weight for name in names if (weight := self.source.quantized(name, outputs, spec.inputs))]
        is_in_order = all(weight.input_order is None for weight in weights)
        return not weights or (is_in_order and spec.inputs % (self.ranks.size * BLOCK) == 0)

    def _own_bias(self, bias: Tensor, share: Share) -> Tensor:
        """Where the ranks' results are added, only the first rank adds the bias."""
        if share.inputs is not None and self.ranks.rank:
            return torch.zeros_like(bias)
        return share.take_outputs(bias, -1).clone(memory_format=torch.contiguous_format)

    def _load_floats(self, spec: MatrixSpec, modules: dict[str, int]) -> Matrix:
        matrix = self.ops.new_matrix(*_own_shape(spec), self._format_of(next(iter(modules))))
        self._fill_floats(matrix, spec, modules)
        return matrix

    def _load_float_stack(self, spec: MatrixSpec, modules: dict[str, int]) -> MatrixStack:
        stored = self.ops.find_format(self._format_of(next(iter(modules)).format(0)))
        stack = self.ops.new_stack(len(spec.share.own_members(spec.stacked)), *_own_shape(spec), stored)
        for index, matrix in _members(stack, spec):
            self._fill_floats(matrix, spec, {module.format(index): size for module, size in modules.items()})
        return stack

    def _fill_floats(self, matrix: Matrix | None, spec: MatrixSpec, modules: dict[str, int]) -> None:
        """Without a matrix, the weights are another rank's, and are only digested."""
        read = filled = 0
        for module, outputs in modules.items():
            slabs: Iterable[Tensor] = self._read(f"{module}.weight", outputs, spec.inputs)
            if spec.transposed:
                slabs = [torch.cat(list(self._read(f"{module}.weight", spec.inputs, outputs))).T.contiguous()]
            for slab in slabs:
                if matrix and (own := spec.share.section(read, len(slab))).outputs:
                    self.ops.fill_matrix(matrix, filled, rows := own.take_inputs(own.take_outputs(slab)).contiguous())
                    filled += len(rows)
                read += len(slab)
                self._advance(slab.numel())

    def _load_quantized(self, spec: MatrixSpec, weights: dict[str, QuantizedWeight]) -> Matrix:
        encoding, _, input_order = next(iter(weights.values()))
        self._prepare(encoding, None if input_order is None else input_order.tolist())
        matrix = self.ops.new_quantized(*_own_shape(spec), encoding, input_order)
        self._fill_quantized(matrix, spec, weights)
        return matrix

    def _load_quantized_stack(self, spec: MatrixSpec, weights: dict[str, list[QuantizedWeight]]) -> MatrixStack:
        first = next(iter(weights.values()))
        self._prepare(first[0].encoding, xxhash.xxh3_128_hexdigest(b";".join(map(_order_bytes, first))))
        kept = [first[index] for index in spec.share.own_members(spec.stacked)]
        stack = self.ops.new_stack(
            len(kept), *_own_shape(spec), Packed(first[0].encoding), input_orders(kept, spec.inputs)
        )
        for index, matrix in _members(stack, spec):
            self._fill_quantized(matrix, spec, {module.format(index): own[index] for module, own in weights.items()})
        return stack

    def _prepare(self, encoding: Encoding, order: object) -> None:
        """Ready the back end for an encoding, and digest all that decides its products other than the weights."""
        self.ops.prepare_encoding(encoding)
        if self._digest:
            self._digest.update(f"{encoding}; {self.ops.describe_input_rounding(encoding)}; {order}".encode())

    def _fill_quantized(self, matrix: Matrix | None, spec: MatrixSpec, weights: dict[str, QuantizedWeight]) -> None:
        read = filled = 0
        for weight in weights.values():
            for index, rows in enumerate(weight.read()):
                if self._digest:
                    self._digest.update(b"" if index else rows.layout.name.encode())
                    self._digest.update(rows.data.cpu().contiguous().numpy().data)
                self._sample(rows.data)
                if matrix and (own := spec.share.section(read, len(rows.data))).outputs:
                    self.ops.fill_quantized(matrix, filled, kept := _own_rows(rows, own))
                    filled += len(kept.data)
                read += len(rows.data)
                self._advance(len(rows.data) * spec.inputs)
        if matrix is None:
            return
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
            self._sample(slab)
            yield slab

    def _sample(self, slab: Tensor) -> None:
        if self.ranks.size > 1:
            self.fingerprint.update(
                (slab if slab.dim() == 1 else slab[0]).cpu().contiguous().view(torch.uint8).numpy().data
            )


def _runs(
    spec: MatrixSpec, modules: dict[str, int], storage: Callable[[str], object]
) -> Iterator[tuple[dict[str, int], MatrixSpec]]:
    """Each run of neighbouring modules that are stored alike, with a spec that has just their outputs."""
    starts = dict(zip(modules, accumulate(modules.values(), initial=0), strict=False))
    for _, group in groupby(modules, storage):
        run = {module: modules[module] for module in group}
        share = spec.share.section(starts[next(iter(run))], sum(run.values()))
        yield run, spec._replace(outputs=tuple(run.values()), share=share)


def _own_shape(spec: MatrixSpec) -> tuple[int, int]:
    return spec.share.count_outputs(sum(spec.outputs)), spec.share.count_inputs(spec.inputs)


def _members(stack: MatrixStack, spec: MatrixSpec) -> Iterator[tuple[int, Matrix | None]]:
    """Each number in the whole stack, with its matrix if this rank keeps it."""
    own = spec.share.own_members(spec.stacked)
    return ((index, stack[own.index(index)] if index in own else None) for index in range(spec.stacked))


def _own_rows(rows: QuantizedRows, share: Share) -> QuantizedRows:
    data, block_bytes = share.take_outputs(rows.data), rows.layout.nbytes
    if share.inputs is not None:
        data = data[:, share.inputs.start // BLOCK * block_bytes : share.inputs.stop // BLOCK * block_bytes]
    return rows._replace(data=data.contiguous())


def _nbytes(fused: Iterable[FusedMatrix | FusedStack]) -> int:
    return sum(segment.data.nbytes for one in fused for segment in one.segments)


def _order_bytes(weight: QuantizedWeight) -> bytes:
    return b"" if weight.input_order is None else weight.input_order.cpu().numpy().tobytes()
