import random
from functools import partial

import pytest

from asyncllm.engine.scheduling.sequence import State
from asyncllm.worker.messages import PENDING_TOKEN
from tests.engine.scheduling.simulation import VOCABULARY, Oracle, Simulation, SlowGuide, SlowOffload, expected_tokens


def ids(step):
    return [planned.sequence_id for planned in step.inputs]


class Stingy:
    """A pacer that gives a prompt any number of rows, or none."""

    def __init__(self, rng):
        self._rng = rng

    def cutter(self, streams, joining):
        assert streams
        return lambda start, rows, scored: self._rng.randint(0, rows)


def late_guides(sequences):
    return [sequence.guide for sequence in sequences if sequence.guide and sequence.guide.is_late]


def storm(seed):
    """Arrivals, aborts, loads, drafts, late masks, cuts and resets on too small a pool. Returns what it exercised."""
    rng = random.Random(seed)
    block_size, num_blocks, sequences = rng.choice([1, 2, 4]), rng.randint(6, 16), rng.randint(1, 6)
    capacity = block_size * num_blocks
    simulation = Simulation(
        num_blocks,
        prefix_caching=rng.random() < 0.8,
        chunked_prefill=rng.random() < 0.8,
        rows=rng.choice([6, 16, 64]),
        sequences=sequences,
        logit_rows=sequences + rng.randint(0, 3),
        block_size=block_size,
    )
    scheduler = simulation.scheduler
    offload = SlowOffload(simulation, rng.randint(1, 5), tails=rng.random() < 0.6) if rng.random() < 0.6 else None
    if rng.random() < 0.6:
        scheduler._drafter = Oracle(partial(expected_tokens, stops=False), seed)
    if rng.random() < 0.4:
        scheduler.pacer = Stingy(rng)
    stems = [[rng.randrange(VOCABULARY) for _ in range(capacity)] for _ in range(3)]
    added, aborted = [], set()

    for _ in range(400):
        move = rng.random()
        if move < 0.1:
            prompt = rng.choice(stems)[: rng.randint(1, rng.choice([3, capacity]))]
            prompt[-1] = rng.choice([prompt[-1], 1])
            sequence = simulation.add(
                prompt,
                max_tokens := rng.randint(1, capacity - len(prompt) + 1),
                min_tokens=rng.choice([0, rng.randint(0, max_tokens)]),
                priority=rng.randint(0, 1),
                cache_salt=rng.choice([None, None, "other"]),
                ignore_eos=rng.random() < 0.6,
                prompt_logprobs=0 if rng.random() < 0.15 else None,
                skip_reading_prefix_cache=rng.random() < 0.05,
                skip_writing_prefix_cache=rng.random() < 0.05,
                repetition_penalty=1.5 if rng.random() < 0.1 else 1,
                guide=SlowGuide(rng) if rng.random() < 0.15 else None,
            )
            added.append(sequence)
        elif move < 0.13 and added:
            victim = rng.choice(scheduler.running if scheduler.running and rng.random() < 0.5 else added)
            if victim.state is not State.FINISHED:
                scheduler.finish(victim)
                aborted.add(victim)
        elif move < 0.14:
            scheduler.reset_prefix_cache(preempt=rng.random() < 0.5)
        elif move < 0.25 and offload and offload.offers:
            race = rng.choice(list(offload.offers))
            for span in rng.sample(offload.offers[race], min(len(offload.offers[race]), 1)):
                offload.arrive(race, span)
        elif move < 0.33 and offload and offload.scatters:
            offload.settle(rng.randrange(len(offload.scatters)), sound=rng.random() < 0.8)
        elif move < 0.37 and offload:
            offload.now += 0.02
        elif move < 0.42 and (late := late_guides(added)):
            rng.choice(late).arrive()
        elif move < 0.7:
            simulation.plan()
        elif simulation.in_flight:
            simulation.complete()
        simulation.check_writers()
        simulation.spoils_drafts = rng.random() < 0.05

    simulation.run()
    while (late := late_guides(added)) or (offload and (offload.offers or offload.scatters)):
        late[0].arrive() if late else offload.settle() if offload.scatters else offload.deliver()
        simulation.run()

    for sequence in added:
        assert sequence.state is State.FINISHED
        assert not sequence.guide or sequence.guide.is_closed
        expected = expected_tokens(sequence)
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in aborted else expected)
        assert sequence.local_tokens + sequence.remote_tokens < sequence.prompt_length
        if sequence.params.prompt_logprobs is not None and sequence not in aborted:
            assert [score.token for score in sequence.prompt_logprobs] == expected[1 : sequence.prompt_length]
    assert (scheduler.running, scheduler.num_waiting, simulation.pool.held) == ([], 0, 0)
    assert sorted(simulation.pool.take(num_blocks)) == list(range(num_blocks))
    return {
        "preemptions": scheduler.preemptions,
        "aborts": len(aborted),
        "accepted drafts": simulation.accepted,
        "rejected drafts": simulation.rejected,
        "deferred rows": simulation.deferred,
        "local hits": sum(sequence.local_tokens > 0 for sequence in added),
        "offload hits": sum(sequence.remote_tokens > 0 for sequence in added),
        "pending rows": sum(planned.tokens[0] == PENDING_TOKEN for step in simulation.history for planned in step),
    }


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_every_request_ends_right_and_no_block_leaks_or_has_two_writers(first_seed):
    runs = [storm(seed) for seed in range(first_seed, first_seed + 50)]
    for kind in runs[0]:
        assert sum(run[kind] for run in runs) >= 20, f"too few {kind} to prove anything"


def test_the_next_step_is_planned_while_one_runs_and_no_row_is_wasted():
    simulation = Simulation()
    sequence = simulation.add([1, 2, 3], max_tokens=5)
    simulation.run()
    assert [list(step[0].tokens) for step in simulation.history] == [[1, 2, 3], *[[PENDING_TOKEN]] * 4]
    assert sequence.tokens == expected_tokens(sequence)


def test_a_penalty_waits_for_its_token_and_misses_no_step():
    simulation = Simulation()
    simulation.add([1, 2], max_tokens=6)
    simulation.add([3, 4], max_tokens=6, presence_penalty=1)
    simulation.run()
    assert [len(step) for step in simulation.history] == [2] * 6


def test_two_long_steps_are_never_in_flight():
    simulation = Simulation()
    simulation.add([1] * 100)
    assert simulation.plan()
    assert not simulation.plan()
    simulation.complete()
    short = simulation.add([2, 3])
    assert short.id in ids(simulation.plan())
    assert [len(planned.tokens) for planned in simulation.plan().inputs] == [1, 1]


def test_a_long_prompt_leaves_a_row_for_each_stream():
    simulation = Simulation()
    stream = simulation.add([1], max_tokens=10, priority=1)
    simulation.plan()
    simulation.add([2] * 200, priority=0)
    simulation.run()
    assert all(stream.id in [planned.sequence_id for planned in step] for step in simulation.history[:10])


def test_the_lowest_priority_number_goes_first_and_ties_go_by_arrival():
    simulation = Simulation(sequences=1)
    added = [simulation.add([1, 2], priority=priority) for priority in (5, 0, 5, -3, 0)]
    simulation.run()
    assert simulation.finished == [added[index] for index in (3, 1, 4, 0, 2)]


def test_the_least_urgent_sequence_is_the_one_preempted():
    simulation = Simulation(num_blocks=4)
    lax = simulation.add([1] * 4, max_tokens=12, priority=1)
    simulation.plan()
    urgent = simulation.add([2] * 4, max_tokens=12, priority=0)
    simulation.run()
    assert (urgent.preemptions, lax.preemptions) == (0, 1)


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it_whole():
    simulation = Simulation(chunked_prefill=False)
    simulation.add([1] * 40, max_tokens=1)
    simulation.add([2] * 40, max_tokens=1)
    simulation.run()
    assert [[len(planned.tokens) for planned in step] for step in simulation.history] == [[40], [40]]


@pytest.mark.parametrize(
    ("length", "options", "hit"),
    [(12, {}, 8), (13, {}, 12), (13, {"cache_salt": "other"}, 0), (13, {"prompt_logprobs": 0}, 0)],
)
def test_what_a_second_request_finds_in_the_cache(length, options, hit):
    simulation = Simulation()
    simulation.add([1] * 12)
    simulation.run()
    second = simulation.add([1] * length, **options)
    simulation.run()
    assert second.local_tokens == hit


def test_a_sequence_that_is_loading_holds_nobody_up():
    simulation = Simulation()
    offload = SlowOffload(simulation)
    loading, other = simulation.add([1] * 24), simulation.add([2] * 3)
    simulation.run()
    assert simulation.finished == [other]
    offload.deliver()
    assert len(simulation.plan().inputs[0].tokens) == 1
    assert loading.remote_tokens == 23


def test_a_step_that_lands_after_a_reset_does_not_refill_the_cache():
    simulation = Simulation()
    first = simulation.add([1] * 12)
    simulation.plan()
    assert not simulation.scheduler.reset_prefix_cache()
    simulation.scheduler.finish(first)
    assert simulation.scheduler.reset_prefix_cache()
    simulation.complete()
    second = simulation.add([1] * 12)
    simulation.run()
    assert second.local_tokens == 0


def test_aborted_requests_do_not_pile_up_in_the_queue():
    simulation = Simulation()
    simulation.add([1])
    for _ in range(100):
        simulation.scheduler.finish(simulation.add([2]))
    assert len(simulation.scheduler._waiting) <= 2


def rows_run(simulation):
    return sum(len(planned.tokens) for step in simulation.history for planned in step)


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(num_blocks=200)
    added = [simulation.add([1] * 200 + [tail] * 3, max_tokens=1) for tail in range(2, 8)]
    simulation.run()
    assert rows_run(simulation) == 200 + 6 * 3
    assert [sequence.tokens for sequence in added] == [expected_tokens(sequence) for sequence in added]


def test_one_that_waits_for_a_prefix_holds_nobody_up_and_takes_over_after_an_abort():
    simulation = Simulation()
    offload = SlowOffload(simulation)
    first, second, other = simulation.add([1] * 20), simulation.add([1] * 20), simulation.add([2] * 3)
    simulation.run()
    assert (simulation.finished, [race.sequence for race in offload.offers]) == ([other], [first])
    simulation.scheduler.finish(first)
    simulation.run()
    assert [race.sequence for race in offload.offers] == [second]


def test_nobody_waits_for_the_prefix_of_a_less_urgent_request():
    simulation = Simulation()
    SlowOffload(simulation)
    simulation.add([1] * 20, priority=1)
    simulation.plan()
    urgent = simulation.add([1] * 20, priority=0)
    simulation.plan()
    assert urgent.state is State.RUNNING
