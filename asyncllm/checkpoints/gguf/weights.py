"""Serves a GGUF file's tensors to the loader, under their names in `transformers`."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.header import TensorInfo
from asyncllm.checkpoints.gguf.names import listed
from asyncllm.checkpoints.gguf.stored_tensor import StoredTensor
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES, RECIPES
from asyncllm.checkpoints.gguf.value_heads import TiledHeads
from asyncllm.checkpoints.gguf.widening import WIDENINGS
from asyncllm.checkpoints.source import WeightSource
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.stored import QuantizedWeight
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

_GIB = 2**30


class Wanted(NamedTuple):
    """A tensor that the model needs."""

    stored_as: str
    shape: tuple[int, ...]  # of the stored tensor, of which `entry` and `rows` may choose a part
    # If not 0, the converter has interleaved the two halves of each head of this many rows, for llama.cpp's RoPE.
    interleaved_head: int = 0
    rows: range | None = None
    entry: int | None = None  # in a stack, such as of experts
    owns_scale: bool = True  # if not, the model applies the `.scale` tensor beside it in some other way
    tiled_rows: TiledHeads | None = None
    tiled_inputs: TiledHeads | None = None
    is_rate: bool = False  # the converter has stored -exp of each value


class GgufWeights(WeightSource):
    keeps_vectors = True

    def __init__(self, file: GgufFile, wanted: Iterable[tuple[str, Wanted]], spare: set[str]) -> None:
        """Refuses a file unless it has just the tensors that are `wanted`, and maybe some that are `spare`."""
        self._file, self._unused = file, file.tensors.keys() - spare
        self._scales: dict[str, list[float]] = {}
        self._tensors = {name: self._find(one) for name, one in wanted}
        if self._unused:
            raise StartupError(f"{file.path} has tensors that are not supported: {listed(list(self._unused), 4)}")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """A convolution's weights are stored without their dimension of size 1."""
        return (slab.reshape(-1, *shape[1:]) for slab in self._tensors[name].floats())

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        return self._tensors[f"{module}.weight"].quantized()

    @cached_property
    def quantization(self) -> str | None:
        """The recipe that the file names, or else the type that most of its quantized weights have."""
        weights, file_type = Counter[str](), self._file.metadata.get("general.file_type")
        for info, *_ in self._tensors.values():
            if info.type.name not in FLOAT_DTYPES:
                weights[info.type.name] += math.prod(info.shape)
        recipe = RECIPES.get(file_type) if isinstance(file_type, int) else None
        return f"GGUF {recipe or weights.most_common(1)[0][0]}" if weights else None

    @property
    def quantized_bytes(self) -> int | None:
        return _loaded_bytes(self._tensors.values()) if self.quantization else None

    def log_widening(self) -> None:
        if rare := [stored for stored in self._tensors.values() if stored.info.type.name in WIDENINGS]:
            logger.warning(
                "No kernel reads %s, so those weights are widened without loss, from %.2f GiB to %.2f GiB. That slows "
                "the start, and decoding as much as it grows the model. A Q4_K_M or IQ4_XS file needs no widening",
                ", ".join(sorted({stored.info.type.name for stored in rare})),
                sum(stored.info.nbytes for stored in rare) / _GIB,
                _loaded_bytes(rare) / _GIB,
            )

    def _find(self, wanted: Wanted) -> StoredTensor:
        name, rows, entry = wanted.stored_as, wanted.rows, wanted.entry
        info = self._take(name, wanted.shape)
        info = info if entry is None else info.entry(entry)
        if len(info.shape) == 1 and info.type.name not in FLOAT_DTYPES:
            raise StartupError(f"{info.path}: tensor {name} is {info.type.name}, but only matrices may be quantized")
        return StoredTensor(
            info.rows(rows) if rows else info,
            wanted.interleaved_head,
            global_scale=self._global_scale(wanted) if info.type.name == "NVFP4" else None,
            is_in_stack=entry is not None,
            tiled_rows=wanted.tiled_rows,
            tiled_inputs=wanted.tiled_inputs,
            is_rate=wanted.is_rate,
        )

    def _global_scale(self, wanted: Wanted) -> float:
        name, for_inputs = (wanted.stored_as.removesuffix("weight") + end for end in ("scale", "input_scale"))
        self._unused.discard(for_inputs)  # that is for activations in 4 bits, and ours have more
        if not wanted.owns_scale or name not in self._file.tensors:
            return 1.0
        if name not in self._scales:
            self._take(name, (1,) if wanted.entry is None else wanted.shape[:1])
            self._scales[name] = self._file.vector(name)
        return self._scales[name][wanted.entry or 0]

    def _take(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (info := self._file.tensors.get(name)) is None:
            raise StartupError(f"tensor {name} is missing from {self._file.path}")
        if (1, *info.shape) == shape:  # llama.cpp's quantizer writes a matrix of one row as a vector
            info = info._replace(shape=shape)
        if info.shape != shape:
            raise StartupError(
                f"{info.path}: tensor {name} has shape {list(info.shape)}; its metadata needs {list(shape)}"
            )
        self._unused.discard(name)
        return info


def _loaded_bytes(tensors: Iterable[StoredTensor]) -> int:
    alike = Counter((stored.encoding, stored.info.shape, stored.info.nbytes) for stored in tensors)
    return sum(
        count * (Packed(encoding).nbytes(*shape) if encoding else nbytes)
        for (encoding, shape, nbytes), count in alike.items()
    )
