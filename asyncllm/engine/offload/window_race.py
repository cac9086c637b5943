"""The race of `race.py`, for a model with several cache groups or with a window.

There, every loaded object lets the steps skip its tokens. Here they can skip only to a point where every group can
resume: a group that keeps every token needs all blocks on the way, and one with a window needs just the window before
that point. Such a stretch is a *hop*. So the race plans the longest hops that the stores' offers allow, and wants only
what those need. If an object turns out to be missing or corrupt, it plans again, and the hop ends at the latest point
that is still whole. The steps compute whatever no hop covers.

A window is loaded into blocks of the race's own, which join the sequence's tables at the hop. So the steps can slide
their own window along meanwhile. The other groups' blocks are the sequence's, and are claimed as in `race.py`.

A set of blocks is an integer here, whose bit `i` stands for entry `i` of a block table.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, groupby, product
from operator import and_
from typing import NamedTuple

from asyncllm.engine.offload.race import BaseRace, RaceRules
from asyncllm.engine.scheduling.sequence import Sequence as TokenSequence
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.parts import Content

Entries = dict[int, list[int]]  # by index in a block table: the blocks there
_ALL = -1  # as a set of blocks


class Source(NamedTuple):
    """A tier, as the race knows it."""

    name: str
    is_expected: bool  # whether it is healthy; the steps wait only for such a tier
    on_hit: Callable[[int], None]  # told how many tokens the steps have skipped thanks to it


class PartOffer(NamedTuple):
    """An object that a tier may supply."""

    source: int
    part: Content
    span: range


class WindowRace(BaseRace[PartOffer]):
    def __init__(
        self,
        sequence: TokenSequence,
        stop: int,
        rules: RaceRules,
        token_seconds: float,
        now: float,
        pool: BlockPool,
        sources: Sequence[Source],
        more_groups: Sequence[int] = (),
    ) -> None:
        """A subclass may add groups that are loaded like windows. Each says how many blocks one entry takes."""
        super().__init__(sequence, stop, rules, token_seconds, now)
        self._pool, self._sources, self.tables = pool, sources, sequence.tables
        retentions = self.tables.retentions
        self._widths = [*(1 for _ in retentions), *more_groups]
        self._groups = range(len(self._widths))
        self._full = [group for group, retention in enumerate(retentions) if not retention.window]
        self._unanswered = set(range(len(sources)))  # the sources whose lookup is under way
        self._offered: list[dict[Content, int]] = [{} for _ in sources]
        # By group: the blocks that the planned hops need, those that a copy is filling, and those that are filled.
        self._wanted, self._claimed, self._loaded = ([0] * len(self._groups) for _ in range(3))
        # By group: the blocks of the claims, and for a window those that are loaded.
        self._claims: dict[PartOffer, dict[int, Entries]] = {}
        self._windows: dict[int, Entries] = {group: {} for group in self._groups if group not in self._full}
        self._suppliers: dict[int, int] = {}  # by index: the source of the first group's block
        self._hop_starts: list[tuple[int, bool]] = []  # each plan's first, and whether the steps may wait for it
        self._tokens_per_block = 0.0  # what loading one of the wanted blocks is worth
        self._abandoned: Sequence[int] = ()  # the groups that a hop does without
        self._is_late = self._has_given_up = False

    # What the load tells it

    def answer(self, source: int, offers: Iterable[PartOffer]) -> None:
        """These are now all that the source offers."""
        self._unanswered.discard(source)
        offered = self._offered[source] = {}
        for offer in offers:
            offered[offer.part] = offered.get(offer.part, 0) | self._blocks_of(offer)
        self._plan()

    def expect_answer(self, source: int) -> None:
        """The source may offer more than it has so far, and will `answer` again."""
        if not self._has_given_up:
            self._unanswered.add(source)

    def withdraw(self, offer: PartOffer) -> None:
        """The object could not be had."""
        if offer.part in (offered := self._offered[offer.source]):
            offered[offer.part] &= ~self._blocks_of(offer)
            self._plan()

    def do_without(self, groups: Sequence[int]) -> None:
        """No step will read these groups again, so a hop gives them blocks with nothing in them."""
        self._abandoned = groups
        self._plan()

    def wants_from(self, source: int) -> bool:
        return any(self._lacking(group) & own for part, own in self._offered[source].items() for group in part.groups)

    def wants(self, offer: PartOffer) -> bool:
        return any(self._lacking(group) & self._blocks_of(offer) for group in offer.part.groups)

    def claim(self, offer: PartOffer) -> list[int]:
        """Returns the object's blocks for each of its groups in turn. If the pool has no room, the race gives up."""
        indexes = {group: [*_indexes(self._lacking(group) & self._blocks_of(offer))] for group in offer.part.groups}
        count = sum(len(own) * self._widths[group] for group, own in indexes.items() if group in self._windows)
        claim = self._claims[offer] = {group: Entries() for group in indexes}
        if (new := self._take(count)) is not None:
            for group, own in indexes.items():
                for index in own:
                    if group in self._windows:
                        claim[group][index] = [new.pop() for _ in range(self._widths[group])]
                    else:
                        claim[group][index] = [self.tables.by_group[group][index]]
                    self._claimed[group] |= 1 << index
        entries = product(claim, _indexes(self._blocks_of(offer)))
        return [block for group, index in entries for block in claim[group].get(index, [-1] * self._widths[group])]

    def _take(self, count: int) -> list[int] | None:
        if count > self._pool.available:
            self._drop_windows(keep=self._wanted)
        if (new := self._pool.take(count)) is None:
            self._give_up()
        return new

    def settle(self, offer: PartOffer, store: str | None) -> int:
        """Returns about how many tokens the object is worth."""
        claim = self._claims.pop(offer)
        is_kept = store is not None and not (self.is_over or self._has_given_up)
        for group, own in claim.items():
            self._claimed[group] &= ~(blocks := sum(1 << index for index in own))
            if is_kept:
                self._loaded[group] |= blocks
                self._windows.get(group, {}).update(own)
            elif group in self._windows:
                self._pool.release([*chain(*own.values())])
        if not is_kept:
            self.withdraw(offer)
            return 0
        self._suppliers |= dict.fromkeys(claim.get(0, ()), offer.source)
        return math.ceil(self._tokens_per_block * sum(len(own) * self._widths[group] for group, own in claim.items()))

    # What it tells the steps

    def update(self, now: float) -> None:
        """Hop if all that it needs is loaded, and set how far the steps may go."""
        sequence, size = self.sequence, self._block_size
        self._note_time(now)
        self._is_late = now >= self.deadline
        ready = next(self._hops(self._loaded), None)
        # While `computed` is behind `planned`, a step is still writing the blocks before the hop.
        if ready and sequence.computed == sequence.planned == ready.start * size and self._fill_abandoned(ready):
            self._hop(ready)
        self._drop_windows(keep=[self._ahead()] * len(self._groups))
        self._plan()
        stops = [*self._stops()]
        is_out_of_blocks = not sequence.steps_in_flight and self.tables.reach() == sequence.planned
        if is_out_of_blocks and sequence.planned not in stops and any(self._windows.values()):
            self._give_up()  # the steps must go on to get to a hop, and they need the blocks of its window for that
            stops = [*self._stops()]
        self._set_boundary(stops)
        if self.is_over:
            self.cancel()

    def cancel(self) -> None:
        super().cancel()
        self._give_up()

    def _stops(self) -> Iterator[int]:
        """Every position that the steps must not pass for now."""
        size, ahead = self._block_size, self._ahead()
        read = (group for group in self._full if group not in self._abandoned)
        yield from (_lowest(self._claimed[group]) * size for group in read if self._claimed[group])
        if ready := next(self._hops(self._loaded), None):
            yield ready.start * size
        unknown = [(_lowest(ahead), self._sources[source].is_expected) for source in self._unanswered if ahead]
        for start, is_expected in self._hop_starts + unknown:
            yield start * size if is_expected and not self._is_late else max(start * size, self._compute_until())

    def _fill_abandoned(self, hop: range) -> bool:
        """A window's table needs blocks even if nobody reads them. If the pool has no room, the race gives up."""
        for group in self._windows.keys() & self._abandoned:
            missing = self._window(group, hop) & ~self._loaded[group]
            if (new := self._pool.take(missing.bit_count())) is None:
                self._give_up()
                return False
            self._windows[group] |= {index: [block] for index, block in zip(_indexes(missing), new, strict=True)}
            self._loaded[group] |= missing
        return True

    def _hop(self, hop: range) -> None:
        size, stop = self._block_size, self._position(hop.stop)
        needed = {group: [*_indexes(self._window(group, hop))] for group in self._windows}
        loaded = {group: {index: self._windows[group].pop(index) for index in own} for group, own in needed.items()}
        self._hand_over(hop.start * size, stop, loaded)
        self._skipped_tokens += stop - hop.start * size
        # If no group keeps every token, most of a hop was never loaded. It counts for the tier that gave its end.
        for source, indexes in groupby(hop, lambda index: self._suppliers.get(index, self._suppliers[hop.stop - 1])):
            end = self._position(max(indexes) + 1)
            self._sources[source].on_hit(end - self.sequence.computed)
            self.sequence.skip_loaded(end, self._sources[source].name)

    def _hand_over(self, start: int, stop: int, loaded: dict[int, Entries]) -> None:
        """Give the sequence what it needs to resume at `stop`."""
        blocks = {group: {index: block for index, (block,) in own.items()} for group, own in loaded.items()}
        self.tables.skip(start, stop, blocks)

    # Planning

    def _plan(self) -> None:
        """The main plan uses all healthy tiers together. A tier also gets a plan of its own if it is not healthy, or
        once the deadline has passed. Otherwise a stalled tier that offers more would keep a sound one's window away.
        """
        sources = range(len(self._sources))
        plans = [([source for source in sources if self._sources[source].is_expected], True)]
        plans += [([source], False) for source in sources if self._is_late or not self._sources[source].is_expected]
        self._wanted, self._hop_starts, covered = [0] * len(self._groups), [], 0
        for members, is_expected in () if self._has_given_up else plans:
            have = [loaded | claimed for loaded, claimed in zip(self._loaded, self._claimed, strict=True)]
            for part, offered in (entry for source in members for entry in self._offered[source].items()):
                for group in part.groups:
                    have[group] |= offered
            hops = [*self._hops(have)]
            self._hop_starts += [(hop.start, is_expected) for hop in hops[:1]]
            for hop in hops:
                covered |= _bits(hop.start, hop.stop)
                for group in self._groups:
                    self._wanted[group] |= 0 if group in self._abandoned else self._window(group, hop)
        self._tokens_per_block = covered.bit_count() * self._block_size / max(self._count_blocks(self._wanted), 1)

    def _hops(self, have: list[int]) -> Iterator[range]:
        """The longest hops over these blocks of each group, in order, as ranges of indexes."""
        if not self._has_given_up:
            have = [_ALL if group in self._abandoned else blocks for group, blocks in enumerate(have)]
        in_all = reduce(and_, have)
        rest = reduce(and_, (have[group] for group in self._full), self._ahead())
        while rest:
            start = _lowest(rest)
            run_stop = _lowest(rest + (1 << start))  # the carry clears a run of ones, and sets the bit behind it
            if (stop := self._latest_whole_window(have, start, run_stop)) > start:
                yield range(start, stop)
            # Only a hop that starts inside a broken window can get further in this run, and it needs all its blocks.
            inside = in_all & _bits(stop + 1, run_stop)
            rest &= -1 << (_lowest(inside) if inside else run_stop)

    def _latest_whole_window(self, have: list[int], start: int, stop: int) -> int:
        while stop > start:
            gaps = ((group, self._window(group, range(start, stop)) & ~have[group]) for group in self._windows)
            group, gap = next(((group, gap) for group, gap in gaps if gap), (0, 0))
            if not gap:
                return stop
            stop = (have[group] & _bits(0, gap.bit_length())).bit_length()
        return start

    def _window(self, group: int, hop: range) -> int:
        """The blocks that a hop must bring for this group. The steps supply those before its start."""
        first = self.tables.retentions[group].first_to_resume(self._position(hop.stop))
        return _bits(max(hop.start, first), hop.stop)

    def _ahead(self) -> int:
        """The blocks that a store may have, and that no step has touched."""
        return _bits(-(-self.sequence.planned // self._block_size), -(-self._end // self._block_size))

    def _lacking(self, group: int) -> int:
        return self._wanted[group] & ~self._claimed[group] & ~self._loaded[group] & self._ahead()

    def _missing_tokens(self) -> float:
        return self._tokens_per_block * self._count_blocks(map(self._lacking, self._groups))

    def _count_blocks(self, by_group: Iterable[int]) -> int:
        return sum(bits.bit_count() * width for bits, width in zip(by_group, self._widths, strict=True))

    def _blocks_of(self, offer: PartOffer) -> int:
        return _bits(offer.span.start // self._block_size, offer.span.stop // self._block_size)

    def _position(self, index: int) -> int:
        return min(index * self._block_size, self._end)

    # Giving back blocks

    def _give_up(self) -> None:
        """The steps will compute the rest. They still wait for the claims that a copy is filling."""
        self._has_given_up = True
        self._unanswered.clear()
        self._drop_windows(keep=[0] * len(self._groups))
        self._plan()

    def _drop_windows(self, keep: list[int]) -> None:
        for group, own in self._windows.items():
            dropped = _indexes(self._loaded[group] & ~keep[group])
            self._pool.release([block for index in dropped for block in own.pop(index, ())])
            self._loaded[group] &= keep[group]


def _bits(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start) if stop > start else 0


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _indexes(bits: int) -> Iterator[int]:
    while bits:
        yield _lowest(bits)
        bits &= bits - 1
