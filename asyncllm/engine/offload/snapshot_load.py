"""The load for a `SnapshotRace`. It looks for snapshots only where a tier has the KV that leads up to them.

A snapshot may lie behind any block, and LMCache takes most of a millisecond for each key of a lookup. So the search
goes back from the end of that KV in growing batches, and stops at the first snapshot, which is usually in the first
batch. The other positions are looked up only if an object then turns out to be missing or corrupt.
"""

from collections.abc import Awaitable, Callable
from itertools import chain, compress

from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.load import run_side_by_side
from asyncllm.engine.offload.snapshot_objects import SnapshotObjects
from asyncllm.engine.offload.snapshot_race import SnapshotRace
from asyncllm.engine.offload.window_load import WindowLoad
from asyncllm.engine.offload.window_race import PartOffer
from asyncllm.kvcache.groups.parts import Piece
from asyncllm.kvcache.spans import runs

FIRST_BATCH = 4  # positions
BATCH_GROWTH = 4


class _Search:
    """For the snapshots within one run of a tier's KV."""

    def __init__(self, positions: list[int], held: Callable[[list[int]], Awaitable[list[int]]]) -> None:
        """`positions` go from the last to the first. `held` looks some up, and gives those that have a snapshot."""
        self.found: list[int] = []
        self._unasked, self._held = positions, held

    async def find_latest(self) -> None:
        count = FIRST_BATCH
        while self._unasked and not self.found:
            await self._ask(count)
            count *= BATCH_GROWTH

    async def find_all(self) -> None:
        if self._unasked:
            await self._ask(len(self._unasked))

    async def _ask(self, count: int) -> None:
        batch, self._unasked = self._unasked[:count], self._unasked[count:]
        self.found += await self._held(batch)


class SnapshotLoad(WindowLoad):
    race: SnapshotRace

    async def _look_up_and_read(self, source: int, tier: Tier) -> None:
        kv, objects = await self._find(source, tier), self._objects(tier)

        async def held(positions: list[int]) -> list[int]:
            """The last piece is written last, so it stands for all. If another is gone, its get will show that."""
            keys = [objects.key(self._keys, position, objects.pieces[-1]) for position in positions]
            return [*compress(positions, await self._look_up(tier, keys) or ())]

        def offers() -> list[PartOffer]:
            spans = map(objects.span, chain(*(search.found for search in searches)))
            return [PartOffer(source, piece, span) for span in spans for piece in objects.pieces] + kv

        searches = [_Search(self._candidates(run, objects), held) for run in runs(offer.span for offer in kv)]
        await run_side_by_side(search.find_latest() for search in searches)
        self._answer(source, offers())
        if any(search.found for search in searches):
            self.race.expect_answer(source)  # or a failed object would end the race before the search could go on
            await self._read(source, tier)
            if any(offer.source == source for offer in self._failed):
                await run_side_by_side(search.find_all() for search in searches)
            self._answer(source, offers())

    def _candidates(self, run: range, objects: SnapshotObjects) -> list[int]:
        positions = self.race.tables.policy.candidates([run], self.race.tables.message_ends)
        return [one for one in reversed(positions) if one > self.race.span.start and objects.can_keep(one)]

    def _done_with(self, tier: Tier, offer: PartOffer, has_failed: bool) -> None:
        """Once a piece has failed, the rest of its snapshot goes unread. It may be damaged too, so all is rewritten."""
        super()._done_with(tier, offer, has_failed)
        if has_failed and isinstance(offer.part, Piece):
            for piece in self._objects(tier).pieces:
                tier.distrust(self._keys.of(offer.span, piece))

    def _objects(self, tier: Tier) -> SnapshotObjects:
        return SnapshotObjects.of(tier, self._context.layout, self._context.grid)

    def _rounds(self, offers: list[PartOffer]) -> list[list[PartOffer]]:
        """From the last to the first, so a snapshot is tried before the KV that is of no use without it."""
        return [offers]
