"""The objects in which a tier holds a snapshot. The load, the save and `prefetch` must agree on them."""

from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.parts import Piece
from asyncllm.kvcache.spans import SpanGrid


class SnapshotObjects(NamedTuple):
    """For one tier. One that keeps no tails gets pieces of only a chunk's size, and can resume only behind a chunk."""

    grid: SpanGrid
    keeps_tails: bool
    pieces: list[Piece]

    @classmethod
    def of(cls, tier: Tier, layout: PoolLayout, grid: SpanGrid) -> "SnapshotObjects":
        return cls(grid, tier.keeps_tails, layout.pieces(grid, tier.keeps_tails))

    def round_down(self, position: int) -> int:
        """The latest position up to this one where the tier's KV can end."""
        return self.grid.block_start(position) if self.keeps_tails else self.grid.chunk_start(position)

    def can_keep(self, position: int) -> bool:
        return position == self.round_down(position)

    def span(self, position: int) -> range:
        """A piece has no tokens of its own, so it goes by the block before its snapshot."""
        return range(position - self.grid.block_size, position)

    def key(self, keys: ObjectKeys, position: int, piece: Piece) -> ObjectKey:
        return keys.of(self.span(position), piece)
