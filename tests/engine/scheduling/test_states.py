"""Recurrent states in the scheduler and in the race, over the pretend model."""

import random
from functools import partial

import pytest

from asyncllm.engine.scheduling.sequence import State
from tests.engine.scheduling.hybrid_simulation import HybridSimulation, SnapshotOffload
from tests.engine.scheduling.simulation import Oracle, SlowGuide, expected_tokens
from tests.engine.scheduling.storm import storm
from tests.engine.scheduling.test_groups import answer, finish, text

STATE, CHUNK = 5, 8  # a state's blocks, in three pieces; a chunk's tokens
KV = 0  # the first of a store's parts. The pieces follow


class LateGuide(SlowGuide):
    """No mask is there until a step has asked for it in vain."""

    def __init__(self):
        super().__init__(random.Random(0))

    def ask(self, generated):
        self.draft = []
        if generated or self.generated is None:
            super().ask(generated)
            self._has_mask = self.is_late = False


def with_drafts(simulation, honesty):
    simulation.scheduler._drafter = Oracle(partial(expected_tokens, stops=False), honesty=honesty)
    return simulation


def rows_run(simulation):
    return sum(len(planned.tokens) for inputs in simulation.history for planned in inputs)


def stored(num_blocks=200, positions=(16, 44, 76), **options):
    """A prompt of ten chunks, which waits for its load."""
    simulation = HybridSimulation(num_blocks, STATE, CHUNK // 4, rows=16)
    offload, sequence = SnapshotOffload(simulation, positions=positions, **options), simulation.add(text(81), 1)
    simulation.run()
    return simulation, offload, sequence


def before(position):
    return range(position - 4, position)


def fetched_snapshots(offload):
    return sorted({offer.span.stop for offer in offload.fetched if not offer.part.is_whole})


def test_every_request_ends_right_and_no_state_leaks_has_two_writers_or_is_read_at_another_position():
    runs = [storm(seed, is_hybrid=True) for seed in range(40)]
    for kind in runs[0]:
        assert sum(run[kind] for run in runs) >= 10, f"too few {kind} to prove anything"


@pytest.mark.parametrize("spare_states", range(5))
def test_the_longest_sequence_runs_twice_with_drafts_whatever_room_is_left(spare_states):
    assert HybridSimulation(10 + STATE, STATE).cache.longest_sequence(500) == 40
    simulation = with_drafts(HybridSimulation(10 + STATE * (1 + spare_states), STATE), honesty=0.5)
    hits = [answer(simulation, text(30), max_tokens=11).local_tokens for _ in range(2)]
    assert simulation.scheduler.preemptions == 0
    assert (bool(hits[1]), bool(simulation.rejected)) == (spare_states > 0, spare_states == 4)


@pytest.mark.parametrize(("spare_states", "preemptions"), [(0, 6), (1, 0)])
def test_a_row_whose_mask_was_late_goes_back_one_state_or_else_starts_again(spare_states, preemptions):
    simulation = HybridSimulation(7 + STATE * (1 + spare_states), STATE, prefix_caching=False)
    sequence = simulation.add(text(20), 6, guide=LateGuide())
    for _ in range(6):
        simulation.run()
        sequence.guide.arrive()
    finish(simulation, sequence)
    assert (simulation.deferred, simulation.scheduler.preemptions) == (6, preemptions)
    assert preemptions or rows_run(simulation) == 25 + 6


@pytest.mark.parametrize(("length", "hit"), [(40, 16), (41, 0), (60, 0)])
def test_a_prompt_that_leaves_no_room_for_a_snapshot_does_without_its_hit(length, hit):
    simulation = HybridSimulation(10 + 2 * STATE, STATE)
    answer(simulation, text(21))
    assert answer(simulation, text(length)).local_tokens == hit


def test_drafts_leave_the_prefix_cache_half_of_the_room():
    simulation = with_drafts(HybridSimulation(55, STATE), honesty=1)
    answer(simulation, text(21, 1))
    answer(simulation, text(5), max_tokens=30)
    assert simulation.accepted > 10
    assert answer(simulation, text(21, 1)).local_tokens == 16


def test_without_any_cache_no_step_writes_a_snapshot():
    simulation = HybridSimulation(200, STATE, prefix_caching=False)
    answer(simulation, text(50), max_tokens=30)
    assert not any(planned.state.copies for inputs in simulation.history for planned in inputs)


def test_a_snapshot_serves_only_its_own_salt_and_adapter_and_is_erased_with_the_salt():
    simulation = HybridSimulation(200, STATE)

    def hits():
        scopes = {}, {"cache_salt": "a"}, {"adapter": b"one"}, {"cache_salt": "a", "adapter": b"one"}
        sequences = [simulation.add(text(21), 1, **scope) for scope in scopes]
        simulation.run()
        return [sequence.local_tokens for sequence in sequences]

    assert (hits(), hits()) == ([0] * 4, [16] * 4)
    simulation.scheduler.erase("a", [])
    assert len(simulation.pool._digests) == 2 * (5 + STATE)
    assert hits() == [16, 0, 16, 0]


def test_a_crowd_of_prompts_is_admitted_only_as_fast_as_each_can_leave_its_snapshot():
    simulation = HybridSimulation(4 * (6 + STATE) + STATE, STATE, rows=128)
    sequences = [simulation.add(text(21, seed), 1) for seed in range(4)]
    simulation.run()
    copies = [len(planned.state.copies) for inputs in simulation.history for planned in inputs]
    assert copies == [1] * len(sequences)


def test_a_load_takes_the_latest_snapshot_and_only_the_kv_before_it():
    simulation, offload, sequence = stored()
    offload.deliver()
    assert (finish(simulation, sequence), fetched_snapshots(offload)) == (76, [76])
    assert len(offload.fetched) == 3 + 10
    simulation.scheduler._offload = None
    assert answer(simulation, text(81)).local_tokens == 76


@pytest.mark.parametrize(
    ("corrupt", "loaded", "snapshots"),
    [
        ([(2, before(76))], 44, [44, 76]),
        ([(1, before(76)), (3, before(44))], 16, [16, 44, 76]),
        ([(1, before(position)) for position in (16, 44, 76)], 0, [16, 44, 76]),
        ([(1, before(44))], 76, [76]),
        ([(KV, range(24, 32))], 16 + 76 - 32, [16, 76]),  # the steps go from one snapshot through the gap
    ],
)
def test_a_load_falls_back_to_the_latest_snapshot_that_is_whole(corrupt, loaded, snapshots):
    simulation, offload, sequence = stored()
    offload.deliver(corrupt)
    assert (finish(simulation, sequence), fetched_snapshots(offload)) == (loaded, snapshots)
    assert rows_run(simulation) == 81 - loaded


def test_a_load_goes_on_from_a_local_hit_and_lets_go_of_that_snapshot():
    simulation = HybridSimulation(200, STATE, CHUNK // 4)
    answer(simulation, text(25))
    offload, sequence = SnapshotOffload(simulation, positions=[76]), simulation.add(text(81), 1)
    simulation.run()
    offload.deliver()
    offload.update_loads()
    assert simulation.pool.held == 21 + 2 * STATE
    assert (finish(simulation, sequence), sequence.local_tokens) == (76 - 20, 20)


def test_kv_without_a_snapshot_is_not_fetched_but_gets_one_for_the_next_time():
    simulation, offload, sequence = stored()
    (race,) = offload.offers
    offload.arrive(race, 0)
    race.answer(0, [offer for offer in offload.offers[race] if offer.part.is_whole and offer.span.stop <= 56])
    offload.deliver()
    assert (finish(simulation, sequence), offload.fetched) == (0, [])
    assert 56 in simulation.cached_snapshots(sequence)


def test_a_snapshot_at_the_prompts_very_end_is_of_no_use():
    simulation = HybridSimulation(200, STATE, CHUNK // 4)
    offload, sequence = SnapshotOffload(simulation, positions=(72, 80)), simulation.add(text(80), 1)
    simulation.run()
    offload.deliver()
    assert (finish(simulation, sequence), fetched_snapshots(offload)) == (72, [72])


def test_a_snapshot_that_the_pool_has_no_room_for_is_computed():
    simulation, offload, sequence = stored(num_blocks=21 + 2 * STATE - 1)
    assert sequence.state is State.RUNNING
    offload.deliver()
    assert (finish(simulation, sequence), simulation.scheduler.preemptions) == (0, 0)


def test_loads_that_start_together_all_have_room_for_their_snapshots():
    simulation = HybridSimulation(3 * (21 + STATE) + STATE, STATE, CHUNK // 4)
    offload = SnapshotOffload(simulation, positions=[76])
    sequences = [simulation.add(text(81, seed), 1) for seed in range(3)]
    simulation.run()
    while offload.offers:
        for _ in [*offload.offers]:
            offload.deliver()
            offload.offers |= {(race := next(iter(offload.offers))): offload.offers.pop(race)}  # to the back
        simulation.run()
    assert [finish(simulation, sequence) for sequence in sequences] == [76] * 3
