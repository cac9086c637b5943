"""Parses the header of one GGUF file: its metadata, and where each tensor lies.

Every count and length is checked before it is used, so a damaged file can cause no large allocation.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from asyncllm.checkpoints.gguf.tensor_types import TENSOR_TYPES, TensorType
from asyncllm.types.errors import StartupError

MAGIC = b"GGUF"
# The largest vocabularies take about a quarter of each limit.
MAX_HEADER_BYTES = 128 << 20
MAX_VALUES = 5_000_000
MAX_ENTRIES = 65_536  # keys, or tensors
MAX_NAME_BYTES = 256

_STRING, _ARRAY = 8, 9
# From the number of a value's type to its letter in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorInfo(NamedTuple):
    path: Path
    offset: int  # from the start of the file
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes

    def rows(self, rows: range) -> "TensorInfo":
        offset = self.offset + rows.start * self.nbytes // self.shape[0]
        return TensorInfo(self.path, offset, self.type, (len(rows), *self.shape[1:]))

    def entry(self, index: int) -> "TensorInfo":
        """One of a stack, such as one expert's matrix."""
        return TensorInfo(self.path, self.offset + index * self.nbytes // self.shape[0], self.type, self.shape[1:])


class Header(NamedTuple):
    metadata: Mapping[str, Any]  # arrays are lists
    tensors: Mapping[str, TensorInfo]


def read_header(path: Path) -> Header:
    try:
        if not path.stat().st_size:
            return parse_header(b"", path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return parse_header(content, path)
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error


def parse_header(content: bytes | mmap.mmap, path: Path) -> Header:
    """`content` is the whole file."""
    if content[: len(MAGIC)] != MAGIC:
        raise StartupError(f"{path} is not a GGUF file: it starts with {content[:24]!r}")
    try:
        return _Parser(content, path).header()
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is damaged: its header has a name that is not UTF-8") from error


class _Parser:
    def __init__(self, content: bytes | mmap.mmap, path: Path) -> None:
        self._content, self._path = content, path
        self._position, self._end = len(MAGIC), min(len(content), MAX_HEADER_BYTES)
        self._values_left = MAX_VALUES

    def header(self) -> Header:
        version = self._scalar("I")
        if version and not version & 0xFFFF:
            raise StartupError(f"{self._path} is a big-endian GGUF file: only little-endian ones are supported")
        if version not in (2, 3):
            raise StartupError(f"{self._path} has GGUF version {version}: only versions 2 and 3 are supported")
        tensor_count, key_count = self._scalars("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._name(tensors)
            tensors[name] = self._tensor(name)
        return Header(metadata, self._place(tensors, metadata.get("general.alignment", 32)))

    def _name(self, known: Mapping[str, object]) -> str:
        if (length := self._scalar("Q")) > MAX_NAME_BYTES:
            raise self._damaged(f"it claims a name of {length} bytes")
        name = self._content[self._advance(length) : self._position].decode()
        if name in known:
            raise self._damaged(f"it has {name!r} twice")
        if not name.isprintable():  # names appear in error messages
            raise self._damaged(f"it has the name {name!r}")
        return name

    def _value(self, key: str) -> Any:
        kind, count = self._scalar("I"), 1
        if is_array := kind == _ARRAY:
            kind, count = self._scalar("I"), self._scalar("Q")
        if kind != _STRING and kind not in _SCALARS:
            raise self._damaged(f"{key} has a value of type {kind}")
        self._values_left -= count
        if self._values_left < 0:
            raise self._damaged(f"{key} claims {count} values")
        values = self._strings(count) if kind == _STRING else list(self._scalars(_SCALARS[kind], count))
        return values if is_array else values[0]

    def _strings(self, count: int) -> list[str]:
        """Nearly all of a header's time is spent in this loop, so it calls none of the other methods.

        Bytes that are not UTF-8 are kept as surrogates, since most texts are never used. The tokenizer checks its own.
        """
        content, position, limit, read_length = (
            self._content,
            self._position,
            self._end,
            struct.Struct("<Q").unpack_from,
        )
        strings = []
        for _ in range(count):
            start = position + 8
            if start > limit or (position := start + read_length(content, position)[0]) > limit:
                raise self._overrun()
            strings.append(content[start:position].decode("utf-8", "surrogateescape"))
        self._position = position
        return strings

    def _tensor(self, name: str) -> TensorInfo:
        if not 1 <= (dimensions := self._scalar("I")) <= 4:
            raise self._damaged(f"tensor {name} claims {dimensions} dimensions")
        shape, number, offset = self._scalars("Q", dimensions)[::-1], self._scalar("I"), self._scalar("Q")
        if (kind := TENSOR_TYPES.get(number)) is None:
            raise StartupError(
                f"{self._path}: tensor {name} has type {number}, which is not supported: use a file of another "
                "quantization, such as Q4_K_M"
            )
        if shape[-1] % kind.block_weights:
            raise self._damaged(f"tensor {name} has rows of {shape[-1]} weights, which {kind.name} can't hold")
        return TensorInfo(self._path, offset, kind, shape)

    def _place(self, tensors: dict[str, TensorInfo], alignment: object) -> dict[str, TensorInfo]:
        """Tensors may not overlap, so together they can't claim more memory than the file's size."""
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two")
        start, end = self._position + -self._position % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise self._damaged(f"tensor {name} overlaps another, or is not aligned")
            end = tensor.offset + tensor.nbytes
        if tensors and start + end > len(self._content):
            raise StartupError(
                f"{self._path} is cut off: it has {len(self._content):,} bytes, and its header claims "
                f"{start + end:,}. Download it again"
            )
        return {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}

    def _scalar(self, letter: str) -> int:
        return int(self._scalars(letter, 1)[0])

    def _scalars(self, letter: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{letter}")
        return layout.unpack_from(self._content, self._advance(layout.size))

    def _advance(self, size: int) -> int:
        """Steps over `size` bytes, and returns where they start."""
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._overrun()
        return start

    def _overrun(self) -> StartupError:
        if self._end < len(self._content):
            return self._damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        return StartupError(f"{self._path} is cut off: its header claims more than the file holds. Download it again")

    def _damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self._path} is damaged: {reason}")
