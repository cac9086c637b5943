"""Long work on the event loop, in turns so short that no stream notices.

A thread would not do: msgspec holds the GIL for the whole of a call.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

TURN_SECONDS = 0.001
SLICE_NUMBERS = 2**14
_GAP = b"\0"  # never part of JSON

_Item = TypeVar("_Item")


async def pause() -> None:
    """Leaves the GIL free for a while. The runner takes it many times in a step, and `sleep(0)` allows one at best."""
    await asyncio.sleep(TURN_SECONDS)


async def in_turns(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """The items, with pauses for other requests. The time that the caller spends on each counts too."""
    ends = time.monotonic() + TURN_SECONDS
    for item in items:
        if time.monotonic() > ends:
            await pause()
            ends = time.monotonic() + TURN_SECONDS
        yield item


async def encode_in_turns(value: object) -> bytearray:
    """`value` as JSON. An iterator in it becomes an array, whose items are made, written and dropped one by one."""
    written = bytearray()
    async for piece in in_turns(_pieces(value)):
        written += piece
    return written


def in_slices(numbers: Sequence[int]) -> Iterator[msgspec.Raw]:
    """For `encode_in_turns`: the same array, where one call would take too long and a call for each far longer."""
    for start in range(0, len(numbers), SLICE_NUMBERS):
        yield msgspec.Raw(msgspec.json.encode(numbers[start : start + SLICE_NUMBERS])[1:-1])


def _pieces(value: object) -> Iterator[bytes]:
    iterators: list[Iterator[object]] = []

    def leave_gap(items: Iterator[object]) -> msgspec.Raw:
        iterators.append(items)
        return msgspec.Raw(_GAP)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_gap).split(_GAP)
    yield first
    for items, after in zip(iterators, rest, strict=True):
        yield b"["
        for index, item in enumerate(items):
            if index:
                yield b","
            yield from _pieces(item)
        yield b"]" + after
