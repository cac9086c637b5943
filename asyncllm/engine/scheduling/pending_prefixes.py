"""Blocks that a running sequence is about to fill, so that others with its prefix wait for them and don't repeat it."""

from collections.abc import Callable, Iterable

from asyncllm.engine.scheduling.sequence import Sequence


class PendingPrefixes:
    def __init__(self, resume: Callable[[Sequence], None]) -> None:
        """`resume` gets each deferred sequence once its block has been filled, or never will be."""
        self._resume = resume
        self._makers: dict[bytes, Sequence] = {}
        self._made: dict[Sequence, list[bytes]] = {}
        self._deferred: dict[bytes, list[Sequence]] = {}

    def make(self, sequence: Sequence, digests: Iterable[bytes]) -> None:
        self._made[sequence] = made = [digest for digest in digests if digest not in self._makers]
        self._makers.update(dict.fromkeys(made, sequence))

    def defer(self, sequence: Sequence, digests: Iterable[bytes]) -> bool:
        """True if the leading digests are promised. Nobody waits for a less urgent sequence."""
        last = None
        for digest in digests:
            if digest not in self._makers or self._makers[digest].rank > sequence.rank:
                break
            last = digest
        if last is not None:
            self._deferred.setdefault(last, []).append(sequence)
        return last is not None

    def end(self, digest: bytes) -> None:
        if self._makers.pop(digest, None) is not None:
            for sequence in self._deferred.pop(digest, ()):
                self._resume(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        for digest in self._made.pop(sequence, ()):
            if self._makers.get(digest) is sequence:
                self.end(digest)
