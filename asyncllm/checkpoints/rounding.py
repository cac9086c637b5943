"""`--quantization int8` and `fp8`: a float checkpoint whose matrices are rounded as they are read.

The native CPU kernels have an int8 format of their own (`ops/formats/int8.py`), which is used in place of this one.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.checkpoints.shard import aligned
from asyncllm.checkpoints.source import WeightSource, slabs
from asyncllm.ops.formats.encoding import BLOCK, GROUP, Encoding, Factor
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight, join_parts

INT8 = Encoding("int8", Factor("bfloat16", GROUP), zero=128)
FP8 = Encoding("fp8", Factor("float32", BLOCK))
_SMALLEST_SCALE = 2.0**-100  # so that weights which are all zero are not divided by zero


def _round_to_int8(rows: Tensor) -> QuantizedRows:
    groups = pad(rows, (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # bfloat16 moves a scale by 1/256 at most, which takes no code beyond 127.5.
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=_SMALLEST_SCALE).bfloat16()
    codes = (groups / scales).round_().add_(128).to(torch.uint8)
    return join_parts(INT8, codes.flatten(1), 8, scale=scales.flatten(1))


def _round_to_fp8(rows: Tensor) -> QuantizedRows:
    scales = (rows.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=_SMALLEST_SCALE)
    codes = (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return join_parts(FP8, codes, 8, scale=scales.expand(-1, -(-rows.shape[1] // BLOCK)))


class Rounding(NamedTuple):
    encoding: Encoding
    round: Callable[[Tensor], QuantizedRows]  # takes float32 rows
    rounds_tables: bool  # whether the embeddings and the head are rounded too


ROUNDINGS = {
    "int8": Rounding(INT8, _round_to_int8, rounds_tables=True),
    # Three bits of mantissa are too few for the head, whose errors go straight into the logits. vLLM leaves it too.
    "fp8": Rounding(FP8, _round_to_fp8, rounds_tables=False),
}


class RoundedWeights(WeightSource):
    def __init__(
        self, floats: WeightSource, name: str, device: torch.device, transposed: bool, elements: tuple[int, int]
    ) -> None:
        """`name` is a key of ROUNDINGS. `transposed` says that a layer's matrices are stored as [inputs, outputs].

        `elements` counts the weights in the layers, and those in the embedding and the head.
        """
        self._floats, self._name, self._rounding = floats, name, ROUNDINGS[name]
        self._device, self._transposed, self._elements = device, transposed, elements
        self.keeps_vectors = floats.keeps_vectors

    def __contains__(self, name: str) -> bool:
        return name in self._floats

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        return self._floats.read(name, shape)

    def has_floats(self, module: str, outputs: int, inputs: int) -> bool:
        return True

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        in_layer = re.search(r"\.\d+\.", module) is not None
        if not in_layer and not self._rounding.rounds_tables:
            return None

        def read() -> Iterator[QuantizedRows]:
            if in_layer and self._transposed:
                whole = torch.cat(list(self._read_to_device(module, inputs, outputs))).T
                rows: Iterator[Tensor] = (whole[first:end].contiguous() for first, end in slabs(whole.shape))
            else:
                rows = self._read_to_device(module, outputs, inputs)
            return (self._rounding.round(slab.float()) for slab in rows)

        return QuantizedWeight(self._rounding.encoding, read)

    @property
    def quantization(self) -> str:
        return self._name

    @property
    def quantized_bytes(self) -> int:
        in_layers, in_tables = self._elements
        rounded = Packed(self._rounding.encoding).nbytes(BLOCK, BLOCK) / BLOCK**2
        return int(in_layers * rounded + in_tables * (rounded if self._rounding.rounds_tables else 2))

    def _read_to_device(self, module: str, *shape: int) -> Iterator[Tensor]:
        for slab in self._floats.read(f"{module}.weight", shape):
            yield aligned(slab).to(self._device)
