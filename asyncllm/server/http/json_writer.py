"""Writes JSON a piece at a time, so that a large response is never whole in memory and holds up no stream."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, TypeAlias, TypeVar

import msgspec

from asyncllm.server.http.time_slices import in_turns

SLICE_NUMBERS = 2**14
_GAP = b"\0"  # marks where a lazy value goes; this byte never occurs in JSON

_Value = TypeVar("_Value")
_Postponed = Iterator[object] | Callable[[], object]

# The types of a response's fields that `json_pieces` computes late. OpenAPI reads them at run time, and sees the plain
# value that the client gets.
if TYPE_CHECKING:
    Lazy: TypeAlias = _Value | Callable[[], _Value]
    LazyList = Iterable[_Value | msgspec.Raw]
else:
    Lazy = Annotated[_Value, "lazy"]
    LazyList = list[_Value]


def json_pieces(value: object) -> Iterator[bytes]:
    """An iterator in `value` becomes an array, and a function its result. Each is made only when it is written."""
    postponed: list[_Postponed] = []

    def leave_gap(lazy: _Postponed) -> msgspec.Raw:
        postponed.append(lazy)
        return msgspec.Raw(_GAP)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_gap).split(_GAP)
    yield first
    for lazy, after in zip(postponed, rest, strict=True):
        yield from json_pieces(lazy()) if callable(lazy) else _array_pieces(lazy)
        yield after


def in_slices(numbers: Sequence[int]) -> Iterator[msgspec.Raw]:
    """A lazy list of many numbers. Encoding all at once would block the loop, and one by one would be slow."""
    for start in range(0, len(numbers), SLICE_NUMBERS):
        yield msgspec.Raw(msgspec.json.encode(numbers[start : start + SLICE_NUMBERS])[1:-1])


async def in_chunks(pieces: Iterable[bytes], chunk_bytes: int) -> AsyncGenerator[tuple[bytes, bool], None]:
    """Joins the pieces into chunks of about `chunk_bytes`. Yields each chunk, and whether another follows."""
    chunk = bytearray()
    async for piece in in_turns(pieces):
        for start in range(0, len(piece), chunk_bytes):
            if len(chunk) >= chunk_bytes:
                yield bytes(chunk), True
                chunk.clear()
            chunk += piece[start : start + chunk_bytes]
    yield bytes(chunk), False


def _array_pieces(items: Iterator[object]) -> Iterator[bytes]:
    yield b"["
    for index, item in enumerate(items):
        if index:
            yield b","
        yield from json_pieces(item)
    yield b"]"
