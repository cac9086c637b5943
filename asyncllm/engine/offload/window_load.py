"""The load for a `WindowRace`. It looks up every part of a prompt's KV, and fetches only what the race wants.

That can change: when an object of the last window fails, an earlier window is wanted. So a tier's task ends after one
pass over its objects, and another is started whenever the race wants more from that tier.
"""

from collections.abc import Sequence
from functools import partial

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.load import Load, LoadContext
from asyncllm.engine.offload.lookup import find_objects
from asyncllm.engine.offload.window_race import PartOffer, Source, WindowRace
from asyncllm.kvcache.groups.parts import Part


def as_source(tier: Tier) -> Source:
    def count(tokens: int) -> None:
        tier.stats.hit_tokens += tokens

    return Source(tier.name, not tier.stats.reads.is_tripped, count)


class WindowLoad(Load[PartOffer]):
    race: WindowRace

    def __init__(self, race: WindowRace, keys: ObjectKeys, tiers: list[Tier], context: LoadContext) -> None:
        """`tiers` are the race's sources."""
        super().__init__(race, tiers, context)
        self._keys = keys
        self._offers: list[list[PartOffer]] = [[] for _ in tiers]  # each tier's, from the last to the first
        self._failed: set[PartOffer] = set()
        for source, tier in enumerate(tiers):
            self._start(tier, self._look_up_and_read(source, tier))

    def update_race(self, now: float) -> None:
        idle = [(source, tier) for source, tier in enumerate(self._tasks) if self._tasks[tier].done()]
        for source, tier in idle:  # checked here and not in the task's callback, which Ctrl-C can cut short
            if self._tasks[tier].cancelled() or self._tasks[tier].exception():
                self.race.answer(source, ())
        self.race.update(now)
        for source, tier in idle:
            if self.race.wants_from(source):
                self._start(tier, self._read(source, tier))

    async def _look_up_and_read(self, source: int, tier: Tier) -> None:
        self._answer(source, offers := await self._find(source, tier))
        if offers:
            await self._read(source, tier)

    async def _look_up(self, tier: Tier, keys: Sequence[bytes]) -> list[bool] | None:
        return await tier.look_up(keys, is_stale=lambda: self.race.is_over)

    def _answer(self, source: int, offers: list[PartOffer]) -> None:
        offers = [offer for offer in offers if offer not in self._failed]
        self._offers[source] = sorted(offers, key=lambda offer: -offer.span.stop)
        self.race.answer(source, offers)
        self._context.loop.wake()

    async def _find(self, source: int, tier: Tier) -> list[PartOffer]:
        look_up = partial(self._look_up, tier)
        found = await find_objects(self.race.span, self._keys, self._context.grid, look_up, self._parts_to_find(tier))
        return [PartOffer(source, part, span) for part, spans in found.items() for span in spans]

    def _parts_to_find(self, tier: Tier) -> dict[Part, bool]:
        """Each with whether it has tails. An earlier release stored whole chunks, if all layers have one shape."""
        layout = self._context.layout
        earlier = {layout.whole: False} if layout.is_uniform else {}
        return earlier | dict.fromkeys(self._context.parts.of(tier), tier.keeps_tails)

    async def _read(self, source: int, tier: Tier) -> None:
        await self._wait_for_nearer(tier)
        for offers in self._rounds(self._offers[source]):
            await self._fetch_all(tier, [offer for offer in offers if offer not in self._failed])

    def _rounds(self, offers: list[PartOffer]) -> list[list[PartOffer]]:
        """Whole chunks are larger, so they are fetched only for what the parts could not supply."""
        return [[offer for offer in offers if offer.part.is_whole == is_whole] for is_whole in (False, True)]

    def _key(self, offer: PartOffer) -> ObjectKey:
        return self._keys.of(offer.span, offer.part)

    def _done_with(self, tier: Tier, offer: PartOffer, has_failed: bool) -> None:
        if has_failed:
            self._failed.add(offer)
            self.race.withdraw(offer)

    def _count_hit(self, tier: Tier, tokens: int) -> None:
        """An object alone saves no token. The race counts them at the hop."""
