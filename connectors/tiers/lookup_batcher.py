"""Merges the lookups that begin together into one call to the store.

That saves calls, but it matters more that they are answered together. Requests that arrive together then share their
first step, as they would without a store. Otherwise the first to be answered would start alone, and the others' prompts
would have to be fitted in, a little at a time, beside its decoding.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

IsStale = Callable[[], bool]  # whether the caller no longer needs the answer
Send = Callable[[Sequence[bytes], IsStale], Awaitable[list[bool] | None]]

MAX_KEYS = 64  # No lookup joins a batch that would then have more, so none waits long for the keys of others.


@dataclass
class _Batch:
    keys: list[bytes] = field(default_factory=list)
    callers: list[IsStale] = field(default_factory=list)
    is_sent: bool = False
    found: list[bool] | None = None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class LookupBatcher:
    """The first caller of a batch sends it. If that one is cancelled, the others get None, as for a failed lookup."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._open: _Batch | None = None

    async def look_up(self, keys: Sequence[bytes], is_stale: IsStale) -> list[bool] | None:
        if self._open is None or self._open.is_sent or len(self._open.keys) + len(keys) > MAX_KEYS:
            self._open = _Batch()
        batch = self._open
        start = len(batch.keys)
        batch.keys += keys
        batch.callers.append(is_stale)
        await asyncio.sleep(0)  # for the tasks that were started together with this one
        if not batch.is_sent:
            try:
                batch.is_sent = True
                batch.found = await self._send(batch.keys, lambda: all(caller() for caller in batch.callers))
            finally:
                batch.has_ended.set()
                batch.callers.clear()  # They refer to their requests, which the last batch must not keep alive.
            await asyncio.sleep(0)  # so that this caller resumes together with the others
        await batch.has_ended.wait()
        return None if batch.found is None else batch.found[start : start + len(keys)]
