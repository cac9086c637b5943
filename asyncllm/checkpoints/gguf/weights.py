"""Serves a GGUF file's tensors to the loader, under their names in `transformers`."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.gguf.file import GgufFile, as_floats, read_bytes
from asyncllm.checkpoints.gguf.header import TensorInfo
from asyncllm.checkpoints.gguf.layouts import LAYOUTS, nvfp4_layout
from asyncllm.checkpoints.gguf.names import listed
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES, RECIPES
from asyncllm.checkpoints.gguf.widening import WIDENINGS, decode, widen
from asyncllm.checkpoints.source import WeightSource, slabs
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.stored import QuantizedRows, QuantizedWeight
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

_GIB = 2**30


class Wanted(NamedTuple):
    """A tensor that the model needs."""

    stored_as: str
    shape: tuple[int, ...]
    # If not 0, the converter has interleaved the two halves of each head of this many rows, for llama.cpp's RoPE.
    interleaved_head: int = 0
    rows: range | None = None  # if it is only a part of the stored tensor, whose `shape` that is


class _Stored(NamedTuple):
    info: TensorInfo
    interleaved_head: int
    global_scale: float | None  # only NVFP4 has one

    @property
    def encoding(self) -> Encoding | None:
        if self.global_scale is not None:
            return nvfp4_layout(self.global_scale).encoding
        form = LAYOUTS.get(self.info.type.name) or WIDENINGS.get(self.info.type.name)
        return form.encoding if form else None

    @property
    def loaded_bytes(self) -> int:
        return Packed(self.encoding).nbytes(*self.info.shape) if self.encoding else self.info.nbytes

    def slabs(self) -> Iterator[Tensor]:
        """The bytes of its rows, in the order that `transformers` has them."""
        head, (rows, *rest) = self.interleaved_head or 1, self.info.shape
        for first, end in slabs((rows // head, head, *rest)):
            slab = read_bytes(self.info, first * head, end * head)
            if head > 1:  # numpy copies whole rows, many times as fast as torch does
                pairs = slab.numpy().reshape(-1, head // 2, 2, slab.shape[1])
                slab = torch.from_numpy(pairs.swapaxes(1, 2).reshape(slab.shape))
            yield slab

    def quantized_rows(self) -> Iterator[QuantizedRows]:
        kind = self.info.type
        layout = LAYOUTS.get(kind.name) if self.global_scale is None else nvfp4_layout(self.global_scale)
        return (QuantizedRows(layout, slab) if layout else widen(kind, slab) for slab in self.slabs())


class GgufWeights(WeightSource):
    keeps_vectors = True

    def __init__(self, file: GgufFile, wanted: Mapping[str, Wanted], settings_tensors: set[str]) -> None:
        """Refuses a file unless it has just the tensors that are `wanted`, and those that were read as settings."""
        self._path, self._file_type = file.path, file.metadata.get("general.file_type")
        self._tensors: dict[str, _Stored] = {}
        unused = file.tensors.keys() - settings_tensors
        for name, (stored_as, shape, interleaved_head, rows) in wanted.items():
            info, global_scale = _checked(file, stored_as, shape), None
            unused.discard(stored_as)
            if rows:
                offset = info.offset + rows.start * info.nbytes // shape[0]
                info = info._replace(offset=offset, shape=(len(rows), *shape[1:]))
            if info.type.name == "NVFP4":
                scale, input_scale = (stored_as.removesuffix("weight") + end for end in ("scale", "input_scale"))
                global_scale = file.vector(scale)[0] if scale in file.tensors and _checked(file, scale, (1,)) else 1.0
                unused -= {scale, input_scale}  # the second is for activations in 4 bits, and ours have more
            self._tensors[name] = _Stored(info, interleaved_head, global_scale)
        if unused:
            raise StartupError(f"{file.path} has tensors that are not supported: {listed(list(unused), 4)}")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """A quantized tensor is decoded, slowly."""
        stored = self._tensors[name]
        for slab in stored.slabs():
            if stored.encoding is None:
                yield as_floats(stored.info, slab)
            else:
                yield decode(stored.info.type, slab) * (stored.global_scale or 1)

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        stored = self._tensors[f"{module}.weight"]
        return QuantizedWeight(stored.encoding, stored.quantized_rows) if stored.encoding else None

    @property
    def quantization(self) -> str | None:
        """The recipe that the file names, or else the type that most of its quantized weights have."""
        weights = Counter[str]()
        for info, *_ in self._tensors.values():
            if info.type.name not in FLOAT_DTYPES:
                weights[info.type.name] += math.prod(info.shape)
        recipe = RECIPES.get(self._file_type) if isinstance(self._file_type, int) else None
        return f"GGUF {recipe or weights.most_common(1)[0][0]}" if weights else None

    @property
    def quantized_bytes(self) -> int | None:
        return sum(stored.loaded_bytes for stored in self._tensors.values()) if self.quantization else None

    def log_widening(self) -> None:
        if rare := [stored for stored in self._tensors.values() if stored.info.type.name in WIDENINGS]:
            logger.warning(
                "No kernel reads %s, so those weights are widened without loss, from %.2f GiB to %.2f GiB. That slows "
                "the start, and decoding as much as it grows the model. A Q4_K_M or IQ4_XS file needs no widening",
                ", ".join(sorted({stored.info.type.name for stored in rare})),
                sum(stored.info.nbytes for stored in rare) / _GIB,
                sum(stored.loaded_bytes for stored in rare) / _GIB,
            )


def _checked(file: GgufFile, name: str, shape: tuple[int, ...]) -> TensorInfo:
    if (info := file.tensors.get(name)) is None:
        raise StartupError(f"tensor {name} is missing from {file.path}")
    if info.shape != shape:
        raise StartupError(f"{info.path}: tensor {name} has shape {list(info.shape)}; its metadata needs {list(shape)}")
    if len(shape) == 1 and info.type.name not in FLOAT_DTYPES:
        raise StartupError(f"{info.path}: tensor {name} is {info.type.name}, but only matrices may be quantized")
    return info
