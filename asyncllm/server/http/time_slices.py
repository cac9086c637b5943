"""Splits long work on the event loop into turns so short that no stream is delayed.

Moving the work to a thread would not help, because msgspec holds the GIL for the whole of a call.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

TURN_SECONDS = 0.001

_Item = TypeVar("_Item")


async def pause() -> None:
    """Frees the GIL for a while. The model's thread needs it many times a step; `sleep(0)` would grant it once."""
    await asyncio.sleep(TURN_SECONDS)


async def in_turns(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Yields the items, and pauses now and then. The time that the caller spends on each counts too."""
    ends = time.monotonic() + TURN_SECONDS
    for item in items:
        if time.monotonic() > ends:
            await pause()
            ends = time.monotonic() + TURN_SECONDS
        yield item
