"""Who holds each KV block, and which idle ones still carry a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held (by one writer, or by any number of readers), cached or free. Each move takes constant time."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.touched = 0  # the blocks from here on were never handed out, so their memory need not exist yet
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._digests: dict[int, bytes] = {}
        self._index: dict[bytes, int] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.num_blocks - len(self._holders)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks that carry the leading digests."""
        found = []
        for digest in digests:
            block = self._index.get(digest)
            if block is None:
                break
            found.append(block)
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold `shared`, and `count` new blocks behind them. None, with nothing held, if there are too few."""
        if count + sum(block in self._cached for block in shared) > self.available:
            return None
        self.hold(shared)
        return [*shared, *(self._take_one() for _ in range(count))]

    def hold(self, blocks: Iterable[int]) -> None:
        """Join the readers of blocks that are held or cached."""
        for block in blocks:
            if block in self._holders:
                self._holders[block] += 1
            else:
                del self._cached[block]
                self._holders[block] = 1

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a held block for sharing. It is full, and nothing will write to it again."""
        self._digests[block] = digest
        self._index.setdefault(digest, block)

    def release(self, blocks: Sequence[int]) -> None:
        # The tail goes first, so that it is evicted before the prefix that it needs.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._shelve(block)

    def clear_cache(self) -> None:
        self._free.extend(self._cached)
        self._cached.clear()
        self._digests.clear()
        self._index.clear()

    def _take_one(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self.touched < self.num_blocks:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._index[self._digests.pop(block)]
        self._holders[block] = 1
        return block

    def _shelve(self, block: int) -> None:
        digest = self._digests.get(block)
        if digest is not None:
            indexed = self._index.setdefault(digest, block)
            if indexed == block:
                self._cached[block] = None
                return
            # Two sequences computed this prefix side by side. One copy is enough, and it counts as just used.
            del self._digests[block]
            if indexed in self._cached:
                self._cached.move_to_end(indexed)
        self._free.append(block)
