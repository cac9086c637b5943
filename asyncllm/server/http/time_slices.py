"""Long work on the event loop, in turns so short that no stream notices.

A thread would not do: msgspec holds the GIL for the whole of a call.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

TURN_SECONDS = 0.001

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
