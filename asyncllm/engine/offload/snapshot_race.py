"""The race for a hybrid model, whose steps can skip only to a snapshot that has all KV before it.

To `WindowRace`, each piece of a snapshot is one more group, with a window of just the block before the snapshot. So a
hop ends at the latest snapshot that is whole, and no other snapshot is wanted.

A copy needs the whole snapshot's blocks, whichever piece it is for. So the first piece to arrive takes them all, and
each piece's entry is that whole table, with references of its own.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

from asyncllm.engine.offload.race import RaceRules
from asyncllm.engine.offload.window_race import Entries, PartOffer, Source, WindowRace
from asyncllm.engine.scheduling.sequence import Sequence as TokenSequence
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.parts import Piece
from asyncllm.kvcache.groups.recurrent.tables import HybridTables
from asyncllm.kvcache.spans import runs


class SnapshotRace(WindowRace):
    """A piece's offer has the span of the block before its snapshot."""

    tables: HybridTables

    def __init__(
        self,
        sequence: TokenSequence,
        stop: int,
        rules: RaceRules,
        token_seconds: float,
        now: float,
        pool: BlockPool,
        sources: Sequence[Source],
        pieces: Sequence[Piece],
    ) -> None:
        # The last token is always computed, and a state can't be taken back over it.
        stop = min(stop, (len(sequence.tokens) - 1) // rules.block_size * rules.block_size)
        super().__init__(sequence, stop, rules, token_seconds, now, pool, sources, [len(one.pages) for one in pieces])

    def answer(self, source: int, offers: Iterable[PartOffer]) -> None:
        """Where a store's KV ends, this prompt parts from an earlier one, or the store has lost a snapshot."""
        super().answer(source, offers := [*offers])
        if found := runs(offer.span for offer in offers if offer.part.is_whole):
            # Behind a whole chunk the prompts may well go on alike. Only tails show the very block where they part.
            is_exact = found[-1].stop % self._chunk_size
            (self.tables.matched_until if is_exact else self.tables.expect_fork)(found[-1].stop)

    def withdraw(self, offer: PartOffer) -> None:
        """A lost snapshot is made again, or every later load would try it first."""
        super().withdraw(offer)
        if isinstance(offer.part, Piece):
            self.tables.expect_fork(offer.span.stop)

    def claim(self, offer: PartOffer) -> list[int]:
        if not isinstance(offer.part, Piece):
            return super().claim(offer)
        assert self.wants(offer)  # otherwise its table may be a sequence's by now
        (group,), index = offer.part.groups, offer.span.start // self._block_size
        self._claims[offer] = {group: {}}
        if table := self._table_of_other_piece(index):
            self._pool.hold(table)
        elif (table := self._take(self.tables.state_blocks)) is None:
            return [-1] * self.tables.state_blocks
        self._claims[offer][group][index] = table
        self._claimed[group] |= 1 << index
        return table

    def _table_of_other_piece(self, index: int) -> list[int] | None:
        """That of the same snapshot, if one of its pieces is loaded or on its way."""
        arriving = (claim.values() for offer, claim in self._claims.items() if isinstance(offer.part, Piece))
        return next((entries[index] for entries in chain(self._windows.values(), *arriving) if index in entries), None)

    def _window(self, group: int, hop: range) -> int:
        return super()._window(group, hop) if group in self._full else 1 << hop.stop - 1

    def _hand_over(self, start: int, stop: int, loaded: dict[int, Entries]) -> None:
        table, *others = (table for piece in loaded.values() for table in piece.values())
        self._pool.release([*chain(*others)])
        self.tables.resume(stop, array("i", table))
