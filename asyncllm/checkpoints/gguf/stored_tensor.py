"""Reads one tensor as `transformers` has it, from the part of a GGUF file that holds it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.gguf.file import as_floats, read_bytes
from asyncllm.checkpoints.gguf.header import TensorInfo
from asyncllm.checkpoints.gguf.layouts import LAYOUTS, SCALED_NVFP4, nvfp4_layout, with_global_scale
from asyncllm.checkpoints.gguf.value_heads import TiledHeads
from asyncllm.checkpoints.gguf.widening import WIDENINGS, widen
from asyncllm.checkpoints.source import decoded, slabs
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight
from asyncllm.types.errors import StartupError


class StoredTensor(NamedTuple):
    info: TensorInfo
    interleaved_head: int = 0
    global_scale: float | None = None  # only NVFP4 has one
    is_in_stack: bool = False
    tiled_rows: TiledHeads | None = None
    tiled_inputs: TiledHeads | None = None
    is_rate: bool = False

    @property
    def encoding(self) -> Encoding | None:
        if self.global_scale is not None:
            return SCALED_NVFP4.encoding
        form = LAYOUTS.get(self.info.type.name) or WIDENINGS.get(self.info.type.name)
        return form.encoding if form else None

    def quantized(self) -> QuantizedWeight | None:
        if (encoding := self.encoding) is None:
            return None
        order = self.tiled_inputs.positions().argsort().int() if self.tiled_inputs and self._splits_blocks else None
        return QuantizedWeight(encoding, lambda: map(self._as_rows, self._slabs()), order)

    def floats(self) -> Iterator[Tensor]:
        """A quantized tensor is decoded, slowly."""
        if weight := self.quantized():
            return decoded(weight, self.info.shape[1])
        floats = (as_floats(self.info, slab) for slab in self._slabs())
        return map(self._logarithms, floats) if self.is_rate else floats

    @property
    def _splits_blocks(self) -> bool:
        """Whether heads of inputs share their scales. Then the columns can't move, so each product moves its inputs."""
        return bool(self.tiled_inputs and self.tiled_inputs.size % self.info.type.block_weights)

    def _logarithms(self, rates: Tensor) -> Tensor:
        if not (rates <= 0).all():
            raise StartupError(f"{self.info.path} is damaged: a decay rate in ssm_a is above 0, or is not a number")
        return rates.double().neg().log()

    def _as_rows(self, slab: Tensor) -> QuantizedRows:
        if self.global_scale is None:
            layout = LAYOUTS.get(self.info.type.name)
            return QuantizedRows(layout, slab) if layout else widen(self.info.type, slab)
        if self.is_in_stack:  # there are thousands, each with its own scale, and a layout takes long to compile
            return with_global_scale(slab, self.global_scale)
        return QuantizedRows(nvfp4_layout(self.global_scale), slab)

    def _slabs(self) -> Iterator[Tensor]:
        """The bytes of its rows, in the order that `transformers` has them."""
        for slab in self._untiled_slabs(self.tiled_rows) if self.tiled_rows else self._slabs_of_whole_heads():
            if self.tiled_inputs and not self._splits_blocks:
                head_bytes = slab.shape[1] // self.tiled_inputs.value_heads
                heads = self.tiled_inputs._replace(size=1).positions().numpy()
                slab = torch.from_numpy(slab.numpy().reshape(len(slab), -1, head_bytes).take(heads, 1)).flatten(1)
            yield slab

    def _untiled_slabs(self, tiled: TiledHeads) -> Iterator[Tensor]:
        whole, positions = read_bytes(self.info, 0, self.info.shape[0]).numpy(), tiled.positions().numpy()
        return (torch.from_numpy(whole[positions[first:end]]) for first, end in slabs(self.info.shape))

    def _slabs_of_whole_heads(self) -> Iterator[Tensor]:
        head, (rows, *rest) = self.interleaved_head or 1, self.info.shape
        for first, end in slabs((rows // head, head, *rest)):
            slab = read_bytes(self.info, first * head, end * head)
            if head > 1:  # numpy copies whole rows, many times as fast as torch does
                pairs = slab.numpy().reshape(-1, head // 2, 2, slab.shape[1])
                slab = torch.from_numpy(pairs.swapaxes(1, 2).reshape(slab.shape))
            yield slab
