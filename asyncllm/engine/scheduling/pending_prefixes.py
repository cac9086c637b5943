"""Tracks the blocks that running sequences are about to fill.

When many requests with one long prefix arrive together, none finds it in the cache yet. The first computes it, and the
others wait here until they can share its blocks.
"""

from collections.abc import Callable, Iterable

from asyncllm.engine.scheduling.sequence import Sequence


class PendingPrefixes:
    def __init__(self, resume: Callable[[Sequence], None]) -> None:
        """`resume` gets each deferred sequence once the block that it waits for is filled, or never will be."""
        self._resume = resume
        self._producers: dict[bytes, Sequence] = {}  # by a block's digest
        self._announced: dict[Sequence, list[bytes]] = {}
        self._deferred: dict[bytes, list[Sequence]] = {}

    def announce(self, sequence: Sequence, digests: Iterable[bytes]) -> None:
        self._announced[sequence] = own = [digest for digest in digests if digest not in self._producers]
        self._producers.update(dict.fromkeys(own, sequence))

    def defer(self, sequence: Sequence, digests: Iterable[bytes]) -> bool:
        """True if it should wait for the leading digests. No sequence waits for a less urgent one."""
        last = None
        for digest in digests:
            if digest not in self._producers or self._producers[digest].order > sequence.order:
                break
            last = digest
        if last is not None:
            self._deferred.setdefault(last, []).append(sequence)
        return last is not None

    def resolve(self, digest: bytes) -> None:
        if self._producers.pop(digest, None) is not None:
            for sequence in self._deferred.pop(digest, ()):
                self._resume(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """It will not fill the rest of its blocks, or not soon."""
        for digest in self._announced.pop(sequence, ()):
            if self._producers.get(digest) is sequence:
                self.resolve(digest)
