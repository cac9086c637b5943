"""The scheduler and the race with cache groups, over the pretend model."""

import pytest

from asyncllm.engine.scheduling.sequence import State
from tests.engine.scheduling.simulation import VOCABULARY, Simulation, expected_tokens
from tests.engine.scheduling.storm import storm
from tests.engine.scheduling.window_offload import WindowOffload

FULL, WINDOW = 0, 1  # the parts of a model with one window
CHUNK = 8


def text(length, seed=0):
    return [hash((seed, position)) % VOCABULARY for position in range(length)]


def answer(simulation, prompt, max_tokens=1):
    sequence = simulation.add(prompt, max_tokens)
    simulation.run()
    assert sequence.tokens == expected_tokens(sequence)
    return sequence


def evict_all_but(simulation, blocks):
    simulation.pool.release(simulation.pool.take(simulation.pool.available - blocks))


def chunk(index):
    return range(index * CHUNK, (index + 1) * CHUNK)


def stored(windows=(0, 16, 16), num_blocks=200, length=81, **options):
    """A prompt of ten chunks, which waits for its load."""
    simulation = Simulation(num_blocks, windows=windows, run_blocks=CHUNK // 4, rows=16)
    offload, sequence = WindowOffload(simulation, **options), simulation.add(text(length), 1)
    simulation.run()
    return simulation, offload, sequence


def finish(simulation, sequence):
    simulation.run()
    assert (sequence.tokens, simulation.pool.held) == (expected_tokens(sequence), 0)
    return sequence.remote_tokens


def fetched(offload, part):
    return sorted(offer.span.start // CHUNK for offer in offload.fetched if offer.part is offload.parts[part])


@pytest.mark.parametrize("windows", [(0, 5, 5), (6,), (0, 1, 9), (0, 0)], ids=str)
def test_every_request_ends_right_and_no_block_leaks_has_two_writers_or_is_read_once_freed(windows):
    runs = [storm(seed, windows) for seed in range(40)]
    for kind in runs[0]:
        assert sum(run[kind] for run in runs) >= 10, f"too few {kind} to prove anything"


@pytest.mark.parametrize("windows", [(0, 0), (0, 5), (6, 0, 9)], ids=str)
def test_the_same_holds_when_the_draft_model_is_dropped_in_the_middle_of_loads(windows):
    runs = [storm(seed, windows, draft_groups=range(1, len(windows))) for seed in range(25)]
    assert sum(run["offload hits"] for run in runs) >= 10


@pytest.mark.parametrize("draft_window", [0, 16])
def test_a_load_goes_on_without_a_dropped_draft_model_even_while_its_object_is_being_copied(draft_window):
    simulation, offload, sequence = stored((0, draft_window), draft_groups=[1])
    (race,) = offload.offers
    offload.arrive(race, 0)
    offload.arrive(race, offload.offers[race][-1])
    offload.drop_draft_model()
    offload.deliver()
    simulation.run()
    assert (sequence.state, fetched(offload, 1)) == (State.FINISHED, [9])
    offload.settle()
    assert finish(simulation, sequence) == 80


def test_a_hop_that_has_no_room_for_a_dropped_draft_models_window_is_given_up():
    simulation, offload, sequence = stored((0, 16), num_blocks=40, draft_groups=[1])
    offload.drop_draft_model()
    offload.deliver()
    others = simulation.pool.take(simulation.pool.available - 3)
    simulation.run()
    assert sequence.computed > 0
    simulation.pool.release(others)
    assert finish(simulation, sequence) == 0


def test_a_long_prompt_holds_a_window_and_a_step_and_no_more():
    simulation = Simulation(1000, windows=(0, 16, 16), rows=8)
    simulation.add(text(400), 20)
    held = []
    while simulation.plan() or simulation.in_flight:
        held.append(simulation.pool.held)
        simulation.complete()
    assert held[0] == 100 + 2 * 2
    assert max(held) <= 105 + 2 * (4 + 2)


@pytest.mark.parametrize(("windows", "longest"), [((0,), 80), ((0, 0), 40), ((0, 8, 8), 56), ((8,), 500), ((99,), 80)])
def test_the_longest_sequence_runs_in_a_pool_that_has_no_room_for_a_whole_step(windows, longest):
    simulation = Simulation(20, windows=windows)
    assert simulation.cache.longest_sequence(500) == longest
    answer(simulation, text(longest - 9), max_tokens=10)
    assert simulation.scheduler.preemptions == 0


def test_a_prompt_waits_while_an_earlier_one_still_needs_the_room_for_its_windows():
    simulation = Simulation(60, windows=(0, 16, 16), run_blocks=2, rows=16)
    offload = WindowOffload(simulation)
    first, second = (simulation.add(text(64, seed), 1) for seed in range(2))
    simulation.run()
    assert (first.state, second.state, simulation.pool.held) == (State.RUNNING, State.WAITING, 16)
    for _ in range(2):
        offload.deliver()
        simulation.run()
    assert (finish(simulation, second), simulation.scheduler.preemptions) == (63, 0)


def test_a_sequence_that_runs_alone_waits_for_the_blocks_that_a_copy_holds():
    simulation = Simulation(3, windows=(8,), prefix_caching=False)
    sequence = simulation.add(text(40), 1)
    simulation.plan()
    simulation.pool.hold(copied := sequence.tables.blocks[:1])
    simulation.run()
    assert (sequence.computed, simulation.scheduler.preemptions) == (12, 0)
    simulation.pool.release(copied)
    finish(simulation, sequence)


@pytest.mark.parametrize("windows", [(0, 16, 16), (16,)], ids=str)
def test_the_local_cache_resumes_anywhere_while_there_is_room(windows):
    simulation = Simulation(2000, windows=windows)
    first = answer(simulation, text(500), max_tokens=41)
    prompts = [text(500), first.tokens + text(9, 1), text(102) + text(50, 1)]
    assert [answer(simulation, prompt).local_tokens for prompt in prompts] == [496, 540, 100]


def test_a_hit_ends_at_the_latest_point_whose_windows_are_all_there():
    simulation = Simulation(200, windows=(0, 4, 16))
    first = answer(simulation, text(81))
    for group, index in (2, 17), (1, 16), (1, 9):
        del simulation.pool._index[first.digests[index] + group.to_bytes(2)]
    assert simulation.cache.find(first.digests.__getitem__, 20).blocks == 16


class SlowCopies:
    """A save that holds each block until the next is full, which is after a short window has let go of it."""

    def __init__(self, simulation):
        self._pool, self._held = simulation.pool, []
        simulation.scheduler._offload = self

    def save(self, sequence):
        self.forget(sequence)
        tables = sequence.tables
        self._held = tables.find([1, 2, 3], range(tables.firsts[1], sequence.published_blocks))
        self._pool.hold(self._held)

    def forget(self, sequence):
        self._pool.release(self._held)
        self._held = []

    def load(self, sequence=None):
        pass

    update_loads = load


@pytest.mark.parametrize("is_saved", [False, True])
def test_in_a_full_pool_a_long_prompt_evicts_its_own_old_windows_and_not_other_prompts(is_saved):
    simulation = Simulation(900, windows=(0, 16, 16, 16), rows=16)
    if is_saved:
        SlowCopies(simulation)
    for seed in range(2):
        answer(simulation, text(800, seed), max_tokens=40)
    again = [text(800), text(600) + text(20, 2)]  # the same prompt, and its document with another question
    assert [answer(simulation, prompt).local_tokens for prompt in again] == [796, 600]


def test_the_end_of_a_long_answer_is_kept_for_the_next_turn():
    simulation = Simulation(700, windows=(0, 16, 16, 16), rows=16)
    first = answer(simulation, text(20), max_tokens=201)
    evict_all_but(simulation, 90)
    assert answer(simulation, first.tokens + text(9, 2)).local_tokens == 220


@pytest.mark.parametrize("windows", [(0, 64, 64), (0, 0, 0)], ids=str)
def test_a_sequence_preempted_within_its_window_loses_only_the_blocks_that_others_need(windows):
    simulation = Simulation(3 * 16, windows=windows)
    simulation.add(text(8, 1), 20)
    victim = simulation.add(text(48), 10)
    simulation.run()
    starts = [planned.start for inputs in simulation.history for planned in inputs if len(planned.tokens) > 1]
    assert (victim.tokens, victim.preemptions) == (expected_tokens(victim), 1)
    assert starts == [0, 0, 4 * (16 - 7)]


def test_prompts_wait_for_one_that_is_computing_their_prefix_again_for_lack_of_its_window():
    simulation = Simulation(200, windows=(0, 16), rows=16)
    answer(simulation, text(101))
    evict_all_but(simulation, 25)
    first = simulation.add(text(101), 1)
    simulation.plan()
    simulation.complete()
    late = [simulation.add(text(100) + text(5, seed), 1) for seed in range(1, 4)]
    simulation.run()
    assert [one.local_tokens for one in (first, *late)] == [0, 100, 100, 100]


def test_computing_a_prompt_twice_does_not_make_its_old_windows_worth_keeping():
    simulation = Simulation(1400, windows=(0, 16, 16, 16), rows=16)
    answer(simulation, text(200, 1))
    for _ in range(2):
        simulation.add(text(800), 1, skip_reading_prefix_cache=True)
        simulation.run()
    evict_all_but(simulation, 620)
    assert [answer(simulation, prompt).local_tokens for prompt in (text(200, 1), text(800))] == [196, 796]


def test_answers_share_a_prompt_that_was_computed_again_for_lack_of_its_window():
    """The full layers' first copy is still cached then, and is evicted while the prompt runs."""
    simulation = Simulation(80, windows=(0, 16), rows=16)
    answer(simulation, text(101))
    evict_all_but(simulation, 25)
    answers = [simulation.add(text(101), 1) for _ in range(2)]
    while answers[0].computed < 64:
        simulation.plan()
        simulation.complete()
    evict_all_but(simulation, 0)
    simulation.run()
    assert [one.local_tokens for one in answers] == [0, 100]


@pytest.mark.parametrize("length", range(78, 83))
def test_a_loaded_prompt_hits_locally_from_then_on(length):
    simulation, offload, sequence = stored(length=length)
    offload.deliver()
    finish(simulation, sequence)
    simulation.scheduler._offload = None
    assert answer(simulation, text(length)).local_tokens == (length - 1) // 4 * 4


def test_in_a_full_pool_the_window_where_two_prompts_have_parted_is_kept_for_the_third():
    simulation = Simulation(700, windows=(0, 16, 16, 16), rows=16)
    answer(simulation, text(1000, 9))
    hits = [answer(simulation, text(40) + text(400, seed)).local_tokens for seed in range(1, 5)]
    assert hits == [0, 0, 40, 40]


def test_a_load_takes_every_full_chunk_and_the_last_window():
    simulation, offload, sequence = stored()
    offload.deliver()
    assert finish(simulation, sequence) == 80
    assert (fetched(offload, FULL), fetched(offload, WINDOW)) == ([*range(10)], [8, 9])


@pytest.mark.parametrize(
    ("corrupt", "computed", "windows"),
    [
        ([(WINDOW, 9)], [9], [7, 8, 9]),
        ([(WINDOW, 8)], [8], [6, 7, 8, 9]),
        ([(FULL, 4)], [4], [2, 3, 8, 9]),
        ([(WINDOW, 3)], [], [8, 9]),
        ([(WINDOW, index) for index in range(10)], [*range(10)], [*range(10)]),
    ],
)
def test_a_corrupt_object_is_computed_from_the_window_before_it(corrupt, computed, windows):
    simulation, offload, sequence = stored()
    offload.deliver(corrupt=[(part, chunk(index)) for part, index in corrupt])
    assert finish(simulation, sequence) == 80 - CHUNK * len(computed)
    rows = [planned.start + row for (planned,) in simulation.history for row in range(len(planned.tokens))]
    assert rows == [*(position for index in computed for position in chunk(index)), 80]
    assert fetched(offload, WINDOW) == windows


def test_a_stalled_tier_that_offers_more_does_not_keep_a_sound_ones_window_away():
    simulation, offload, sequence = stored(length=401, num_blocks=400, tiers=2)
    (race,) = offload.offers
    for source in range(2):
        offload.arrive(race, source)
    offload.offers[race] = [offer for offer in offload.offers[race] if offer.source == 0 and offer.span.stop <= 320]
    race.answer(0, offload.offers[race])
    offload.deliver()
    offload.now = 1
    offload.update_loads()
    offload.deliver()
    assert finish(simulation, sequence) == 320


def test_a_window_that_leaves_the_steps_no_room_is_given_up():
    simulation, offload, sequence = stored(num_blocks=21 + 2 * 6)
    (race,) = offload.offers
    offload.arrive(race, 0)
    for offer in [offer for offer in offload.offers[race] if offer.part is offload.parts[WINDOW]]:
        offload.arrive(race, offer)
    while offload.scatters:
        offload.settle()
    offload.now = 1
    assert (finish(simulation, sequence), simulation.scheduler.preemptions) == (0, 0)
