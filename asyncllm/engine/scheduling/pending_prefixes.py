"""Tracks the blocks that running sequences are about to fill.

When many requests with one long prefix arrive together, none finds it in the cache yet. The first computes it, and the
others wait here until they can share its blocks.
"""

from collections.abc import Callable, Iterable

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.groups.manager import Hit


class PendingPrefixes:
    def __init__(self, resume: Callable[[Sequence], None], block_size: int, least_gain: int) -> None:
        """`resume` gets each deferred sequence once the block that it waits for is filled, or never will be.

        Nobody waits to gain fewer blocks than `least_gain`.
        """
        self._resume, self._block_size, self._least_gain = resume, block_size, least_gain
        self._producers: dict[bytes, Sequence] = {}  # by a block's digest
        self._announced: dict[Sequence, list[bytes]] = {}
        self._deferred: dict[bytes, list[Sequence]] = {}

    @property
    def has_producers(self) -> bool:
        return bool(self._producers)

    def announce(self, sequence: Sequence, digests: Iterable[bytes]) -> None:
        self._announced[sequence] = own = [digest for digest in digests if digest not in self._producers]
        self._producers.update(dict.fromkeys(own, sequence))

    def defer(self, sequence: Sequence, hit: Hit, readable: int) -> bool:
        """True if it should wait for more of its first `readable` blocks. No sequence waits for a less urgent one.

        Between its hit and a producer's blocks may lie some that are cached, but lack a window or a snapshot.
        """
        shared = 0
        for index in range(hit.blocks, readable):
            producer = self._producers.get(sequence.digests[index])
            if producer is not None and producer.order <= sequence.order:
                shared = index + 1
            elif index >= hit.matched:
                break
        if shared - hit.blocks < self._least_gain:
            return False
        last = sequence.digests[shared - 1]
        self._deferred.setdefault(last, []).append(sequence)
        self._producers[last].tables.expect_fork(shared * self._block_size)
        return True

    def resolve(self, digest: bytes) -> None:
        if self._producers.pop(digest, None) is not None:
            for sequence in self._deferred.pop(digest, ()):
                self._resume(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """It will not fill the rest of its blocks, or not soon."""
        for digest in self._announced.pop(sequence, ()):
            if self._producers.get(digest) is sequence:
                self.resolve(digest)
