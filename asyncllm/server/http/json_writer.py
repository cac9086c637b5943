"""Writes JSON a piece at a time, so that a large response is never whole in memory and holds up no stream."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence

import msgspec

from asyncllm.server.http.time_slices import in_turns

CHUNK_BYTES = 2**18
SLICE_NUMBERS = 2**14
_GAP = b"\0"  # never part of JSON

Lazy = Iterator[object] | Callable[[], object]


def json_pieces(value: object) -> Iterator[bytes]:
    """An iterator in `value` becomes an array, and a function its result. Each is made only when it is written."""
    postponed: list[Lazy] = []

    def leave_gap(lazy: Lazy) -> msgspec.Raw:
        postponed.append(lazy)
        return msgspec.Raw(_GAP)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_gap).split(_GAP)
    yield first
    for lazy, after in zip(postponed, rest, strict=True):
        yield from json_pieces(lazy()) if callable(lazy) else _array_pieces(lazy)
        yield after


def in_slices(numbers: Sequence[int]) -> Iterator[msgspec.Raw]:
    """For `json_pieces`: the same array, where one call would take too long and a call for each far longer."""
    for start in range(0, len(numbers), SLICE_NUMBERS):
        yield msgspec.Raw(msgspec.json.encode(numbers[start : start + SLICE_NUMBERS])[1:-1])


async def in_chunks(pieces: Iterable[bytes]) -> AsyncGenerator[tuple[bytes, bool], None]:
    """The pieces, joined into chunks that are worth sending. With each comes whether another follows."""
    chunk = bytearray()
    async for piece in in_turns(pieces):
        for start in range(0, len(piece), CHUNK_BYTES):
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk), True
                chunk.clear()
            chunk += piece[start : start + CHUNK_BYTES]
    yield bytes(chunk), False


def _array_pieces(items: Iterator[object]) -> Iterator[bytes]:
    yield b"["
    for index, item in enumerate(items):
        if index:
            yield b","
        yield from json_pieces(item)
    yield b"]"
