import pytest

from asyncllm.engine.scheduling.sequence import State
from asyncllm.worker.messages import PENDING_TOKEN
from tests.engine.scheduling.simulation import Simulation, SlowOffload, expected_tokens
from tests.engine.scheduling.storm import storm


def ids(step):
    return [planned.sequence_id for planned in step.inputs]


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
