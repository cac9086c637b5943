"""Stores for a simulation with cache groups. Nothing arrives, fails or is found until a test says so."""

import random

from asyncllm.engine.offload.window_race import PartOffer, Source, WindowRace
from asyncllm.kvcache.groups.parts import Part
from tests.engine.scheduling.simulation import SlowOffload


def parts_of(windows, draft_groups=()):
    """One for each model and window, and the whole."""
    kinds = [(window, group in draft_groups) for group, window in enumerate(windows)]
    by_window = [tuple(group for group, own in enumerate(kinds) if own == one) for one in dict.fromkeys(kinds)]
    return [Part(groups, (), (), False) for groups in by_window], Part(tuple(range(len(windows))), (), (), True)


class WindowOffload(SlowOffload):
    """Each tier has any object with the chance `share`. With `whole`, it may also have chunks of all layers.

    `offers` has a tier's number for a lookup that is not answered yet.
    """

    def __init__(self, simulation, tiers=1, share=1, whole=False, seed=0, draft_groups=()):
        super().__init__(simulation, simulation.cache.retentions[0].run_blocks)
        self.parts, self._whole = parts_of(simulation.windows, draft_groups)
        self._draft_groups = draft_groups
        self.fetched = []
        self._rng, self._share, self._has_whole = random.Random(seed), share, whole
        self._sources = [Source(f"tier {index}", index != 2, lambda tokens: None) for index in range(tiers)]

    def load(self, sequence):
        start = sequence, self._grid.block_start(len(sequence.tokens)), self.rules, self._token_seconds, self.now
        self.offers[self._start_race(*start, self._simulation.pool, self._sources)] = [*range(len(self._sources))]
        self.update_loads()

    def drop_draft_model(self):
        self._simulation.unread = self._draft_groups
        for race in self.offers:
            race.do_without(self._draft_groups)

    def update_loads(self):
        for race in list(self.offers):
            race.update(self.now)
            if race.is_over:
                del self.offers[race]

    def arrive(self, race, offer):
        if isinstance(offer, int):
            self.offers[race].remove(offer)
            self.offers[race] += (found := self._look_up(race.span, offer))
            race.answer(offer, found)
        elif race.wants(offer) and not any((race, offer) == scatter[:2] for scatter in self.scatters):
            self.fetched.append(offer)
            super().arrive(race, offer)
            self.offers[race].append(offer)

    def settle(self, place=0, sound=True):
        race, offer, *_ = self.scatters[place]
        if not sound and race in self.offers:
            self.offers[race].remove(offer)
        super().settle(place, sound)

    def deliver(self, corrupt=()):
        """All that the oldest race wants, from the last to the first. `corrupt` has a part's index and a span."""
        race = next(iter(self.offers))
        for source in [one for one in self.offers[race] if isinstance(one, int)]:
            self.arrive(race, source)
        while wanted := [offer for offer in self.offers[race] if race.wants(offer)]:
            self.arrive(race, offer := max(wanted, key=lambda offer: offer.span.stop))
            self.settle(-1, sound=not any(offer[1:] == (self.parts[part], span) for part, span in corrupt))

    def _start_race(self, *arguments):
        race = WindowRace(*arguments)
        race.do_without(self._simulation.unread)
        return race

    def _look_up(self, wanted, source):
        grid = self._grid
        chunks = grid.chunks(wanted.start, wanted.stop)
        tails = [
            tail for tail in grid.fill_gaps(grid.chunk_start(wanted.stop), wanted.stop, []) if tail.stop > wanted.start
        ]
        offers = [PartOffer(source, part, span) for part in self.parts for span in chunks + tails]
        offers += [PartOffer(source, self._whole, span) for span in chunks if self._has_whole]
        return [offer for offer in offers if self._rng.random() < self._share]

    def _values(self, race, offer):
        return super()._values(race, offer.span, offer.part.groups)
