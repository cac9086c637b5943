"""Which runs of a sequence's tokens a store may hold as one object. A span is a `range` of token positions.

Most are whole chunks. The blocks behind the last whole chunk are kept in tails. A tail is 1, 2, 4, 8... blocks long,
and starts at a multiple of its own length, counted from its chunk's start. So 13 blocks become tails of 8, 4 and 1:

    |0 1 2 3 4 5 6 7|8 9 10 11|12|

When the sequence grows to 15 blocks, those stay, and two more are added: |13|14|.

This rule leaves a reader few tails to ask for, though it can't know where the writer's prompt ended. Two spans never
overlap unless one contains the other. And a prompt that differs only near the end still finds the earlier tails.
"""

from collections.abc import Iterable


class SpanGrid:
    def __init__(self, chunk_size: int, block_size: int) -> None:
        self.chunk_size, self.block_size = chunk_size, block_size
        doublings = (chunk_size // block_size - 1).bit_length()
        self.tail_sizes = [block_size << power for power in reversed(range(doublings))]  # the longest first

    def chunk_start(self, position: int) -> int:
        return position - position % self.chunk_size

    def block_start(self, position: int) -> int:
        return position - position % self.block_size

    def chunks(self, start: int, stop: int) -> list[range]:
        """The chunks that end after `start`, and by `stop`."""
        size = self.chunk_size
        return [range(at, at + size) for at in range(self.chunk_start(start), stop - size + 1, size)]

    def tails(self, start: int, stop: int) -> list[range]:
        """Every tail of `start`'s chunk that ends after `start`, and by `stop`."""
        first = self.chunk_start(start)
        stop = min(stop, first + self.chunk_size)
        return [
            range(at, at + size)
            for size in self.tail_sizes
            for at in range(start - (start - first) % size, stop - size + 1, size)
        ]

    def fill_gaps(self, start: int, stop: int, held: Iterable[range]) -> list[range]:
        """The fewest tails that cover what `held` leaves out between two block boundaries of one chunk."""
        tails = []
        for span in (*outermost(held), range(stop, stop)):
            while start < span.start:
                offset, room = start % self.chunk_size, span.start - start
                size = next(size for size in self.tail_sizes if size <= room and offset % size == 0)
                tails.append(range(start, start := start + size))
            start = max(start, span.stop)
        return tails


def outermost(spans: Iterable[range]) -> list[range]:
    """The spans that no other contains, in order."""
    kept: list[range] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if not kept or span.start >= kept[-1].stop:
            kept.append(span)
    return kept


def runs(spans: Iterable[range]) -> list[range]:
    """The stretches that the spans cover without a gap, in order."""
    joined: list[range] = []
    for span in outermost(spans):
        joined.append(range(joined.pop().start, span.stop) if joined and joined[-1].stop == span.start else span)
    return joined
