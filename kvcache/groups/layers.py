"""What a layer's mixer declares that it caches."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class LayerCache(NamedTuple):
    """A key and a value for each token."""

    kv_heads: int
    head_size: int
    window: int = 0  # a row reads only this many tokens, itself included; 0 for all

    def of_rank(self, ranks: int) -> Self:
        """What one of that many ranks keeps."""
        return self._replace(kv_heads=len(own_heads(self.kv_heads, 0, ranks)))


class SharedCache(NamedTuple):
    """The mixer writes nothing. It reads an earlier layer's KV, and no further back than that layer's window."""

    layer: int

    def of_rank(self, ranks: int) -> Self:
        return self


class RecurrentCache(NamedTuple):
    """No KV, but one state for each sequence, which sums up all of its tokens so far."""

    floats: int
    stretches: tuple[int, ...] = ()  # the lengths that add up to `floats`. Each rank keeps an equal part of each

    @classmethod
    def of(cls, stretches: Sequence[int]) -> Self:
        return cls(sum(stretches), tuple(stretches))

    def of_rank(self, ranks: int) -> Self:
        return self._replace(floats=self.floats // ranks, stretches=tuple(one // ranks for one in self.stretches))


Cache = LayerCache | SharedCache | RecurrentCache


def own_heads(heads: int, rank: int, ranks: int) -> range:
    """If there are fewer heads than ranks, neighbouring ranks keep the same one."""
    first = rank * heads // ranks
    return range(first, first + max(heads // ranks, 1))
