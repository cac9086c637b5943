"""What the places of the snapshots promise, with blocks of 16 tokens and, for long texts, Qwen3.5-4B's proportions."""

import random

import pytest
import torch

from asyncllm.kvcache.groups.layers import LayerCache, RecurrentCache
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.spans import SpanGrid
from tests.engine.scheduling.hybrid_simulation import HybridSimulation
from tests.engine.scheduling.simulation import EOS, VOCABULARY, expected_tokens
from tests.engine.scheduling.test_groups import answer, evict_all_but
from tests.engine.scheduling.test_states import rows_run, with_drafts

BLOCK, TWO_BLOCKS = 16, 32
DELTA_NET = RecurrentCache(32 * 128 * 128 + 3 * 8192)
QWEN_4B = PoolLayout([DELTA_NET, DELTA_NET, DELTA_NET, LayerCache(4, 256)] * 8, BLOCK, torch.bfloat16)
SMALL_STATE = 3


def engine(state_blocks=SMALL_STATE, num_blocks=5000, rows=512, sequences=16, block_size=BLOCK):
    return HybridSimulation(
        num_blocks, state_blocks, rows=rows, sequences=sequences, logit_rows=32, block_size=block_size
    )


def words(length, seed=0):
    """They have no EOS, which ends a message. Those of small seeds differ from the first on."""
    return [1 + seed % (VOCABULARY - 1), *random.Random(seed).choices(range(1, VOCABULARY), k=length)][:length]


def computed(simulation, prompt):
    return len(prompt) - answer(simulation, prompt).local_tokens


def test_a_repeated_prompt_of_any_length_computes_at_most_two_blocks():
    simulation = engine(rows=100)
    for length in [*range(1, 70), 255, 256, 257, 271, 272, 273, 1000]:
        answer(simulation, prompt := words(length, length))
        assert max(computed(simulation, prompt) for _ in range(2)) <= TWO_BLOCKS, length


@pytest.mark.parametrize("has_drafts", [False, True])
@pytest.mark.parametrize("keeps_answers", [False, True])
def test_a_chats_next_turn_computes_from_where_it_diverges_and_two_blocks_more(keeps_answers, has_drafts):
    simulation, rng = with_drafts(engine(), honesty=0.7) if has_drafts else engine(), random.Random(0)
    chat, known = [*words(40), EOS], 0
    for turn in range(10):
        chat += [*words(rng.randint(1, 30), turn), EOS, *words(3)]
        opening = [] if keeps_answers else words(rng.randint(1, 16), 1)
        sequence = answer(simulation, chat + opening, max_tokens=rng.randint(1, 50))
        assert known - TWO_BLOCKS <= sequence.local_tokens <= known
        known = len(sequence.tokens if keeps_answers else chat)
        chat = [*sequence.tokens, EOS] if keeps_answers else [*chat, *words(20, 2), EOS]
    assert bool(simulation.accepted and simulation.rejected) == has_drafts


def test_the_answers_snapshot_keeps_up_with_drafts_that_pass_several_blocks():
    """A stop token may end the answer anywhere in a draft."""
    simulation = with_drafts(engine(block_size=2), honesty=0.7)
    sequence = simulation.add(words(10), 100)
    while simulation.plan():
        simulation.complete()
        assert simulation.cached_snapshots(sequence) in ([8], [8, sequence.computed // 2 * 2])
        assert sequence.computed < 12 or len(simulation.cached_snapshots(sequence)) == 2
    assert (sequence.computed, min(simulation.accepted, simulation.rejected) > 10) == (109, True)


@pytest.mark.parametrize(
    ("system", "questions"),
    [
        (0, [20, 7, 300, 64, 33]),
        (1000, [200, 15, 90, 700, 1]),
        (1901, [900, 40, 16, 257, 5]),
        (2030, [257, 9, 9, 9, 9]),
    ],
)
def test_a_document_with_five_questions(system, questions):
    simulation = engine(QWEN_4B.state_blocks, rows=4096)
    document = [*words(system), EOS][:system] + words(4096, 1)
    rows = [computed(simulation, [*document, *words(size, seed), EOS, 1]) for seed, size in enumerate(questions)]
    first, second, *later = (own - size - 2 for own, size in zip(rows, questions, strict=True))
    assert first == len(document)
    assert second < 4096 / 3
    assert max(later) <= TWO_BLOCKS


@pytest.mark.parametrize("length", range(200, 216, 5))
def test_the_third_question_is_a_hit_even_if_only_the_first_two_begin_alike(length):
    simulation, document = engine(), words(length)
    for seed in (1, 2):
        answer(simulation, document + words(12, 5) + words(60, seed))
    assert computed(simulation, document + words(60, 3)) <= 60 + TWO_BLOCKS


def test_a_shared_system_prompt_is_a_hit_for_the_second_request():
    simulation, system = engine(QWEN_4B.state_blocks), [EOS, *words(299), EOS]
    hits = [answer(simulation, [*system, *words(200, seed), EOS, 1]).local_tokens for seed in (1, 2)]
    assert hits == [0, 288]


@pytest.mark.parametrize(("own", "steps"), [(0, 4), (5, 4), (40, 5), (400, 12)])
def test_prompts_that_arrive_together_compute_their_prefix_once_and_then_run_side_by_side(own, steps):
    simulation = engine()
    sequences = [simulation.add(words(700) + words(own, seed), 1) for seed in range(10)]
    simulation.run()
    assert all(sequence.tokens == expected_tokens(sequence) for sequence in sequences)
    assert min(sequence.local_tokens for sequence in sequences[1:]) >= 700 - TWO_BLOCKS
    assert len(simulation.history) <= steps


def test_prompts_that_arrive_while_the_first_is_in_their_prefix_wait_for_it():
    simulation = engine(rows=64)
    simulation.add(words(200) + words(40, 9), 1)
    simulation.plan()
    simulation.complete()
    sequences = [simulation.add(words(200) + words(40, seed), 1) for seed in range(3)]
    simulation.run()
    assert [sequence.local_tokens for sequence in sequences] == [192] * 3


def test_prompts_that_arrive_after_the_first_has_passed_their_prefix_compute_it_once_more():
    simulation = engine()
    simulation.add(words(200) + words(600, 9), 1)
    simulation.plan()
    sequences = [simulation.add(words(200) + words(40, seed), 1) for seed in range(8)]
    simulation.run()
    assert [sequence.local_tokens for sequence in sequences] == [0, *[192] * 7]
    assert len(simulation.history) <= 4


@pytest.mark.parametrize("length", [300, 304, 305])
def test_sixteen_answers_compute_their_prompt_once_and_start_together(length):
    simulation = engine()
    first = simulation.add(words(length), 4)
    siblings = [simulation.add(words(length), 4, sibling_of=first) for _ in range(15)]
    simulation.run()
    assert min(sibling.local_tokens for sibling in siblings) >= length - TWO_BLOCKS
    assert len(simulation.history) <= 2 + 4


def test_the_snapshots_of_a_long_prompt_are_stored_in_little_more_room_than_its_kv():
    assert (QWEN_4B.token_bytes, QWEN_4B.state_bytes) == (32 * 2**10, 50.25 * 2**20)
    simulation = engine(QWEN_4B.state_blocks, rows=16384)
    sequence = answer(simulation, [*words(500), EOS, *words(32_768 - 505), EOS, 1, 2, 3])
    snapshots = simulation.cached_snapshots(sequence)
    padded_tokens = sum(piece.tokens for piece in QWEN_4B.pieces(SpanGrid(256, BLOCK), keeps_tails=True))
    assert {496, *range(2048, 32_768, 2048), 32_768 - BLOCK} <= {*snapshots}
    assert len(snapshots) * padded_tokens <= 1.2 * 32_768


def test_a_long_answer_leaves_a_snapshot_at_each_interval_and_one_at_its_end():
    simulation = engine()
    sequence = answer(simulation, words(40), max_tokens=290)
    assert simulation.cached_snapshots(sequence) == [16, 256, 320]
    assert simulation.pool.touched <= 21 + (3 + 2) * SMALL_STATE  # with the working state, and the one being written


def test_the_answers_snapshot_stays_where_it_was_when_the_answer_ended():
    """The step behind the stop token is already in flight then, and here it fills a block."""
    simulation = engine()
    sequence = simulation.add(words(40), 100)
    while len(sequence.tokens) < 80:
        while simulation.plan():
            pass
        simulation.complete()
    assert (sequence.planned, saved := sequence.tables.answer_snapshot) == (80, 64)
    simulation.scheduler.finish(sequence)
    simulation.run()
    assert saved in simulation.cached_snapshots(sequence)


def test_an_answer_does_not_drop_the_snapshot_of_an_earlier_one_that_it_passes():
    simulation = engine()
    _, longer = (answer(simulation, words(40), max_tokens) for max_tokens in (30, 60))
    assert simulation.cached_snapshots(longer) == [16, 64, 96]


@pytest.mark.parametrize(("spare_states", "blocks"), [(1, 6), (2, 10)])
def test_in_a_small_pool_the_answers_snapshot_does_not_evict_the_prompts(spare_states, blocks):
    simulation = engine(num_blocks=blocks + SMALL_STATE * (1 + spare_states))
    answer(simulation, words(50), max_tokens=blocks * BLOCK - 50)
    assert computed(simulation, words(50)) == 50 - 32


def test_a_preempted_sequence_resumes_from_its_latest_snapshot():
    simulation = engine()
    sequence = simulation.add(words(40), 80)
    while len(sequence.tokens) < 105:
        simulation.plan()
        simulation.complete()
    simulation.scheduler._preempt(sequence)
    simulation.run()
    assert sequence.tokens == expected_tokens(sequence)
    assert rows_run(simulation) == 119 + (104 - 96)


@pytest.mark.parametrize(
    ("room", "hit"), [(37 + 3 * 3, 576), (37 + 3 * 3 - 1, 576), (36 + 3 * 3 - 1, 512), (32 + 2 * 3, 512), (16 + 3, 256)]
)
def test_a_prompt_is_evicted_from_its_end_so_that_each_snapshot_stays_with_its_kv(room, hit):
    simulation = engine(num_blocks=100)
    sequence = answer(simulation, words(600))
    assert simulation.cached_snapshots(sequence) == [256, 512, 576]
    evict_all_but(simulation, room)
    assert answer(simulation, words(600)).local_tokens == hit


def test_a_snapshot_that_is_resumed_from_outlasts_newer_ones():
    simulation = engine(num_blocks=100)
    for seed in (0, 1, 0):
        answer(simulation, words(100, seed))
    evict_all_but(simulation, 6 + SMALL_STATE)
    assert [answer(simulation, words(100, seed)).local_tokens for seed in (0, 1)] == [80, 0]
