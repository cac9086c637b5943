"""Moves weights from a source into a back end, and digests them on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import xxhash
from torch import Tensor

from asyncllm.checkpoints.safetensors import WeightSource, aligned_copy
from asyncllm.ops.backend import Ops
from asyncllm.ops.operands import Matrix


class Loader:
    def __init__(
        self, source: WeightSource, ops: Ops, digest: xxhash.xxh3_128 | None, advance: Callable[[int], None]
    ) -> None:
        """`advance` is told how many matrix elements each slab brought."""
        self.source = source
        self.ops = ops
        self.parts: dict[Matrix, Mapping[str, int]] = {}  # what each matrix was stacked from
        self._digest = digest
        self._advance = advance

    def vector(self, name: str, size: int) -> Tensor:
        return torch.cat([slab.to(self.ops.device, torch.float32, copy=True) for slab in self._read(name, size)])

    def matrix(self, parts: Mapping[str, int], inputs: int, bias: bool = False, transposed: bool = False) -> Matrix:
        """Stack the modules in `parts`, which gives each one's outputs, so that one product serves them all."""
        matrix = self.ops.new_matrix(sum(parts.values()), inputs)
        self.parts[matrix], row = parts, 0
        for module, outputs in parts.items():
            slabs: Iterable[Tensor] = self._read(f"{module}.weight", outputs, inputs)
            if transposed:
                slabs = [torch.cat(list(self._read(f"{module}.weight", inputs, outputs))).T.contiguous()]
            for slab in slabs:
                self.ops.fill_matrix(matrix, row, slab)
                row += len(slab)
                self._advance(slab.numel())
        if bias:
            matrix.bias = torch.cat([self.vector(f"{module}.bias", outputs) for module, outputs in parts.items()])
        return matrix

    def equal(self, first: str, second: str, *shape: int) -> bool:
        return all(map(torch.equal, self._read(first, *shape), self._read(second, *shape)))

    def _read(self, name: str, *shape: int) -> Iterator[Tensor]:
        for slab in self.source.read(name, shape):
            if slab.data_ptr() % slab.itemsize:
                slab = aligned_copy(slab)
            slab = slab.to(self.ops.dtype)
            if self._digest:
                self._digest.update(slab.cpu().view(torch.uint8).numpy().data)
            yield slab
