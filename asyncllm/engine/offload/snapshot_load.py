"""The load for a `SnapshotRace`. It looks for snapshots only where a tier has the KV that leads up to them."""

from itertools import compress

from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.lookup import LookUp
from asyncllm.engine.offload.snapshot_race import SnapshotRace
from asyncllm.engine.offload.window_load import WindowLoad
from asyncllm.engine.offload.window_race import PartOffer
from asyncllm.kvcache.spans import runs


class SnapshotLoad(WindowLoad):
    race: SnapshotRace

    async def _find(self, source: int, tier: Tier, look_up: LookUp) -> list[PartOffer]:
        """A snapshot's last piece is written last, so it stands for all. If another is gone, its get will show that."""
        kv, grid, tables = await super()._find(source, tier, look_up), self._context.grid, self.race.tables
        pieces = self._context.layout.pieces(grid, tier.keeps_tails)
        spans = [
            range(position - grid.block_size, position)
            for position in tables.policy.candidates(runs(offer.span for offer in kv), tables.message_ends)
            if position > self.race.span.start and (tier.keeps_tails or position == grid.chunk_start(position))
        ]
        found = await look_up([self._keys.of(span, pieces[-1]) for span in spans]) if spans else None
        return [PartOffer(source, piece, span) for span in compress(spans, found or ()) for piece in pieces] + kv

    def _rounds(self, offers: list[PartOffer]) -> list[list[PartOffer]]:
        """From the last to the first, so a snapshot is tried before the KV that is of no use without it."""
        return [offers]
