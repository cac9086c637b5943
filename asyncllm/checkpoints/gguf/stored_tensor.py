"""Reads one tensor as `transformers` has it, from the part of a GGUF file that holds it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.gguf.file import as_floats, read_bytes
from asyncllm.checkpoints.gguf.header import TensorInfo
from asyncllm.checkpoints.gguf.layouts import LAYOUTS, SCALED_NVFP4, nvfp4_layout, with_global_scale
from asyncllm.checkpoints.gguf.widening import WIDENINGS, widen
from asyncllm.checkpoints.source import decoded, slabs
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight


class StoredTensor(NamedTuple):
    info: TensorInfo
    interleaved_head: int = 0
    global_scale: float | None = None  # only NVFP4 has one
    is_in_stack: bool = False

    @property
    def encoding(self) -> Encoding | None:
        if self.global_scale is not None:
            return SCALED_NVFP4.encoding
        form = LAYOUTS.get(self.info.type.name) or WIDENINGS.get(self.info.type.name)
        return form.encoding if form else None

    def quantized(self) -> QuantizedWeight | None:
        encoding = self.encoding
        return QuantizedWeight(encoding, lambda: map(self._as_rows, self._slabs())) if encoding else None

    def floats(self) -> Iterator[Tensor]:
        """A quantized tensor is decoded, slowly."""
        if weight := self.quantized():
            return decoded(weight, self.info.shape[1])
        return (as_floats(self.info, slab) for slab in self._slabs())

    def _as_rows(self, slab: Tensor) -> QuantizedRows:
        if self.global_scale is None:
            layout = LAYOUTS.get(self.info.type.name)
            return QuantizedRows(layout, slab) if layout else widen(self.info.type, slab)
        if self.is_in_stack:  # there are thousands, each with its own scale, and a layout takes long to compile
            return with_global_scale(slab, self.global_scale)
        return QuantizedRows(nvfp4_layout(self.global_scale), slab)

    def _slabs(self) -> Iterator[Tensor]:
        """The bytes of its rows, in the order that `transformers` has them."""
        head, (rows, *rest) = self.interleaved_head or 1, self.info.shape
        for first, end in slabs((rows // head, head, *rest)):
            slab = read_bytes(self.info, first * head, end * head)
            if head > 1:  # numpy copies whole rows, many times as fast as torch does
                pairs = slab.numpy().reshape(-1, head // 2, 2, slab.shape[1])
                slab = torch.from_numpy(pairs.swapaxes(1, 2).reshape(slab.shape))
            yield slab
