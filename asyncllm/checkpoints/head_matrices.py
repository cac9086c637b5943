"""Serves latent attention's `kv_b_proj` as two modules for each head, so that they can be loaded as stacks.

`kv_b_proj` has each head's key rows and then its value rows. `v_b_proj.N` is head N's value rows, as they are stored.
`k_b_proj.N` is the transpose of its key rows. Codes can't be transposed, as neighbouring inputs share a scale, so those
are decoded to floats.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from asyncllm.checkpoints.shard import aligned
from asyncllm.checkpoints.source import WeightSource
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight

WHOLE, KEYS, VALUES = "kv_b_proj", "k_b_proj", "v_b_proj"


class HeadMatrices(WeightSource):
    def __init__(self, source: WeightSource, module: str, heads: int, plain: int, value: int, latent: int) -> None:
        """`module` is a layer's `kv_b_proj`. A head has `plain` key rows and `value` value rows."""
        self._source, self._module, self._heads, self._plain = source, module, heads, plain
        self._shape = heads * (plain + value), latent

    def __contains__(self, name: str) -> bool:
        return f"{self._module}.weight" in self._source

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        half, head = name.split(".")[-3:-1]
        rows = self._floats[int(head)]
        yield rows[: self._plain].T.contiguous() if half == KEYS else rows[self._plain :]

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        half, head = module.split(".")[-2:]
        if half == KEYS or self._quantized is None:
            return None
        weight, (layout, codes) = self._quantized
        rows = QuantizedRows(layout, codes.unflatten(0, (self._heads, -1))[int(head), self._plain :])
        return weight._replace(read=lambda: iter([rows]))

    @cached_property
    def _floats(self) -> Tensor:
        slabs = self._source.read(f"{self._module}.weight", self._shape)
        return torch.unflatten(torch.cat([aligned(slab) for slab in slabs]), 0, (self._heads, -1))

    @cached_property
    def _quantized(self) -> tuple[QuantizedWeight, QuantizedRows] | None:
        if (weight := self._source.quantized(self._module, *self._shape)) is None:
            return None
        slabs = list(weight.read())
        return weight, QuantizedRows(slabs[0].layout, torch.cat([slab.data for slab in slabs]))
