"""What a tier remembers of its store's contents, so that it does not copy and write a chunk that is already there."""

import math
import time
from collections import OrderedDict
from collections.abc import Sequence

MAX_KEYS = 2**16


class ExpiringSet:
    """A set that drops a key `seconds` after it was last added, or earlier if there are more than `MAX_KEYS`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._added_at: OrderedDict[bytes, float] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return time.monotonic() - self._added_at.get(key, -math.inf) < self._seconds

    def add(self, key: bytes) -> None:
        self._added_at[bytes(key)] = time.monotonic()  # an `ObjectKey` would keep its description alive too
        self._added_at.move_to_end(key)
        while self._added_at and (len(self._added_at) > MAX_KEYS or next(iter(self._added_at)) not in self):
            self._added_at.popitem(last=False)

    def discard(self, key: bytes) -> None:
        self._added_at.pop(key, None)

    def clear(self) -> None:
        self._added_at.clear()


class PresenceCache:
    def __init__(self, seconds: float) -> None:
        # The keys that the store was seen to have. They expire because the store may evict without telling us.
        self.present = ExpiringSet(seconds)
        # The keys whose chunk was missing or corrupt when it was read. A lookup may still list them, so they are
        # written again without one.
        self.unreadable = ExpiringSet(math.inf)

    def record(self, keys: Sequence[bytes], found: Sequence[bool]) -> None:
        """Take in the answer to a lookup."""
        for key, present in zip(keys, found, strict=True):
            (self.present.add if present else self.present.discard)(key)

    def is_sound(self, key: bytes) -> bool:
        return key in self.present and key not in self.unreadable
