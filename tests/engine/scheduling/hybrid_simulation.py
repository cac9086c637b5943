"""The simulation for a hybrid model, and its stores. A page of a state holds a hash of the prefix that it sums up."""

from collections import Counter

from asyncllm.engine.offload.snapshot_race import SnapshotRace
from asyncllm.engine.offload.window_race import PartOffer
from asyncllm.kvcache.groups.parts import Piece
from asyncllm.kvcache.groups.recurrent.manager import HybridManager
from asyncllm.kvcache.groups.recurrent.policy import SnapshotPolicy
from asyncllm.kvcache.groups.recurrent.snapshots import page_digests
from asyncllm.kvcache.spans import SpanGrid
from tests.engine.scheduling.simulation import EOS, Simulation, prefix_kv
from tests.engine.scheduling.window_offload import WindowOffload


def page(prefix, index):
    return "state", prefix, index


class HybridSimulation(Simulation):
    """A page fills every slot of its block, so KV and states overwrite each other as they do in the real pool."""

    def __init__(self, num_blocks, state_blocks, chunk_blocks=16, interval=None, **options):
        self.state_blocks, self._chunk_blocks, self._interval = state_blocks, chunk_blocks, interval
        super().__init__(num_blocks, run_blocks=chunk_blocks, **options)
        self._counts = Counter(dict.fromkeys(["snapshots", "ways back taken", "ways back lacking"], 0))
        self._published, publish = [], self.pool.publish
        self.pool.publish = lambda *arguments: (self._published.append(arguments[:2]), publish(*arguments))

    def exercised(self):
        return {**self._counts, "failures": len(self.failed)}

    def complete(self):
        step, preemptions = self.in_flight[0], self.scheduler.preemptions
        super().complete()
        self._counts["ways back lacking"] += self.scheduler.preemptions - preemptions
        if self._published:
            self._check_published(step.sequences)

    def check_writers(self):
        """A state that a step in flight writes is nobody else's, and one that it reads is held."""
        super().check_writers()
        writers, inputs = {}, [planned for step in self.in_flight for planned in step.inputs]
        for planned in inputs:
            written = [block for table in self._written(planned) for block in table]
            assert len({*written, *planned.blocks}) == len(written) + len(planned.blocks)
            for block in written:
                assert writers.setdefault(block, planned.sequence_id) == planned.sequence_id
                assert self.pool._holders[block] == 1
                assert block not in self.pool._digests
        for planned in inputs:
            for block in planned.state.source or ():
                assert block in self.pool._holders
                assert writers.get(block, planned.sequence_id) == planned.sequence_id

    def check_blocks(self):
        """Between its steps, a sequence has its working state, and at most one more to go on from."""
        super().check_blocks()
        for sequence in self.scheduler.running:
            if not sequence.steps_in_flight:
                assert sequence.tables.held <= len(sequence.tables.blocks) + 2 * self.state_blocks

    def cached_snapshots(self, sequence):
        """The positions in its tokens where the prefix cache has one that is whole."""
        size, pages = self.limits.block_size, range(self.state_blocks)
        return [
            (index + 1) * size
            for index in range(len(sequence.tokens) // size)
            if all(map(self.pool.has, page_digests(sequence.digests[index], pages)))
        ]

    def _make_cache(self, retentions):
        size = self.limits.block_size
        self.policy = SnapshotPolicy(SpanGrid(self._chunk_blocks * size, size), self.state_blocks, [EOS])
        if self._interval:  # in blocks, for texts that are far shorter than a real interval
            self.policy.interval = self._interval * size
        return HybridManager(self.pool, retentions, self.state_blocks, self.policy)

    def _forward(self, planned, kv):
        super()._forward(planned, kv)
        source, target, copies = planned.state
        if planned.start:
            assert len(source) == self.state_blocks
            assert all(self._holds(block, page(kv[planned.start - 1], index)) for index, block in enumerate(source))
            self._counts["ways back taken"] += source is not target and planned.start % self.limits.block_size > 0
        else:
            assert source is None
        for position, table in [*copies, (len(kv), target)]:
            assert planned.start < position <= len(kv)
            for index, block in enumerate(table):
                self._fill(block, page(kv[position - 1], index))

    def _spoil(self, planned):
        super()._spoil(planned)
        for table in self._written(planned):
            for block in table:
                self._fill(block, -1)

    def _check_published(self, sequences):
        """Each block that the step has published holds what its digest says."""
        size, truth = self.limits.block_size, {}
        for sequence in sequences:
            kv = prefix_kv(sequence, sequence.tokens)
            truth |= {sequence.digests[end // size - 1]: kv[end - size : end] for end in range(size, len(kv) + 1, size)}
        for block, digest in self._published:
            if digest in truth:
                assert [self.memory[block, offset][1] for offset in range(size)] == truth[digest]
            else:
                index = int.from_bytes(digest[-4:])
                assert self._holds(block, page(truth[digest[:-4]][-1], index))
                self._counts["snapshots"] += index == 0
        self._published.clear()

    def _written(self, planned):
        return [planned.state.target, *(table for _, table in planned.state.copies)]

    def _fill(self, block, value):
        self.memory |= {(block, offset): value for offset in range(self.limits.block_size)}

    def _holds(self, block, value):
        return all(self.memory[block, offset] == value for offset in range(self.limits.block_size))


class SnapshotOffload(WindowOffload):
    """Each tier has any chunk, tail or piece with the chance `share`.

    The snapshots are at `positions`, or else at some of the block boundaries, which differ from tier to tier.
    """

    def __init__(self, simulation, tiers=1, share=1, seed=0, positions=None):
        super().__init__(simulation, tiers, share, seed=seed)
        pages, most = range(simulation.state_blocks), self.rules.chunk_size // self.rules.block_size
        self.pieces = [Piece(index, pages[at : at + most], 0) for index, at in enumerate(pages[::most])]
        self.parts, self._positions = [self._whole, *self.pieces], positions

    def _start_race(self, *arguments):
        return SnapshotRace(*arguments, self.pieces)

    def _look_up(self, wanted, source):
        grid, size, offers = self._grid, self.rules.block_size, []
        boundaries = range(wanted.start + size, wanted.stop + 1, size)
        for position in self._positions or [position for position in boundaries if self._rng.random() < 0.4]:
            if position in boundaries:
                offers += [PartOffer(source, piece, range(position - size, position)) for piece in self.pieces]
                offers += [PartOffer(source, self._whole, span) for span in self._tails_before(position)]
        offers += [PartOffer(source, self._whole, span) for span in grid.chunks(wanted.start, wanted.stop)]
        return [offer for offer in dict.fromkeys(offers) if self._rng.random() < self._share]

    def _tails_before(self, position):
        return self._grid.fill_gaps(self._grid.chunk_start(position), position, [])

    def _values(self, race, offer):
        if offer.part.is_whole:
            return super()._values(race, offer)
        prefix = prefix_kv(race.sequence, race.sequence.tokens)[offer.span.stop - 1]
        pages = range(self._simulation.state_blocks)
        return [page(prefix, index) if index in offer.part.pages else None for index in pages for _ in offer.span]
