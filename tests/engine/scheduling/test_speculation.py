"""Drafts change no bit of an answer, whatever they guess; and they are made only where they pay."""

import random
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

from asyncllm import AsyncLLM
from asyncllm.engine.scheduling.ngram_proposer import MAX_INDEXED_PER_STEP, NgramIndex, NgramProposer
from asyncllm.engine.scheduling.speculation import Speculator, merge_guesses
from asyncllm.ops.kernels import NO_TOKEN
from asyncllm.types.errors import EngineGenerateError
from asyncllm.worker.messages import PENDING_TOKEN
from tests.engine.helpers import GREEDY, SEEDED, metric, random_prompt, run, run_all, until_idle
from tests.engine.scheduling.simulation import Oracle, Simulation, SlowGuide, expected_tokens
from tests.engine.scheduling.timeline import Timeline, cpu, gpu, int8

PROMPTS = [random_prompt(length, seed=length) for length in (1, 15, 16, 33, 70)]
LONG = replace(SEEDED, max_tokens=40)


def everything(result):
    return [
        (one.token_ids, one.text, one.logprobs, one.cumulative_logprob, one.finish_reason, one.stop_reason)
        for one in result.outputs
    ]


def drafts(llm):
    """Tokens drafted and accepted."""
    return [metric(llm, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]


def foretell(llm, results, **options):
    texts = {tuple(one.prompt_token_ids): one.prompt_token_ids + one.outputs[0].token_ids for one in results}
    llm._core.scheduler._drafter = Oracle(lambda one: texts[tuple(one.tokens[: one.prompt_length])], **options)


@pytest.fixture
async def plain(tiny_model):
    async with AsyncLLM(tiny_model, speculation=False, enable_prefix_caching=False) as llm:
        yield llm
        assert not drafts(llm)[0]


@pytest.mark.parametrize(
    "params",
    [
        replace(GREEDY, max_tokens=40),
        LONG,
        replace(LONG, n=2, prompt_logprobs=1),
        replace(LONG, allowed_token_ids=[5, 6, 7], logit_bias={6: 1.5}),
        replace(LONG, logit_bias={50: 100}, stop_token_ids=[50], min_tokens=19),
        replace(
            LONG, allowed_token_ids=[*range(5, 25)], frequency_penalty=0.7, presence_penalty=1, repetition_penalty=1.3
        ),
    ],
    ids=["greedy", "seeded", "two answers", "edited", "min_tokens", "penalties"],
)
@pytest.mark.parametrize("args", [{}, {"num_gpu_blocks_override": 8}, {"max_model_len": 96}], ids=str)
async def test_the_same_bits_whatever_is_guessed(tiny_model, params, args):
    async with AsyncLLM(tiny_model, speculation=False, **args) as llm:
        expected = await run_all(llm, PROMPTS, params)
    async with AsyncLLM(tiny_model, **args) as llm:
        foretell(llm, expected)
        assert [*map(everything, await run_all(llm, PROMPTS, params))] == [*map(everything, expected)]
        drafted, accepted = drafts(llm)
        assert drafted > accepted > 10
        await until_idle(llm)


@pytest.mark.parametrize("kind", ["token", "string"])
async def test_tokens_behind_a_stop_reach_no_output_count_or_cache(plain, engine, kind):
    prompt, params = PROMPTS[1], replace(LONG, allowed_token_ids=plain.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"))
    whole = await run(plain, prompt, params)
    tokens, text = whole.outputs[0].token_ids, whole.outputs[0].text
    end = max(index for index in range(5, 16) if tokens[index] not in tokens[:index])
    params = replace(params, **({"stop_token_ids": [tokens[end]]} if kind == "token" else {"stop": [text[end]]}))
    async with engine() as llm:
        llm._core.scheduler._drafter = oracle = Oracle(None)
        oracle.draft = lambda step: {0: tokens[1:30]} if step.sequences[0].planned == len(prompt) + 1 else {}
        assert everything(await run(llm, prompt, params)) == everything(await run(plain, prompt, params))
        assert (drafts(llm), metric(llm, "vllm:generation_tokens_total")) == ([29, 29], end + 1)
        await until_idle(llm)
        assert (await run(llm, prompt + tokens, replace(GREEDY, max_tokens=1))).num_cached_tokens == 16


async def test_a_guess_that_makes_nans_harms_no_answer_and_no_later_user_of_its_block(plain, tiny_model):
    expected = await run_all(plain, PROMPTS, LONG)
    async with AsyncLLM(tiny_model, num_gpu_blocks_override=8) as llm:
        runner = llm._core._executor.runner
        runner.kv.caches[0].data.fill_(float("nan"))
        sample = runner._sampler.sample

        def spoil_rejected_rows(inputs, states):
            sampled = sample(inputs, states)
            for planned, result in zip(inputs, sampled.results(), strict=True):
                end = planned.start + len(planned.tokens)
                for position in range(end - planned.drafted + len(result.accepted), end):
                    block, buffer = (
                        planned.blocks[position // 16],
                        runner.kv.take_buffer(16 * runner.kv.layout.token_bytes),
                    )
                    runner.kv.gather([block], buffer)
                    chunk = buffer.allocation.view(runner.kv.layout.dtype, *runner.kv.layout.whole.chunk_shape(16))
                    chunk[:, :, position % 16] = float("nan")
                    runner.kv.scatter([block], buffer)
                    buffer.release()
            return sampled

        runner._sampler.sample = spoil_rejected_rows
        foretell(llm, expected, honesty=0.5)
        for _ in range(2):
            assert [*map(everything, await run_all(llm, PROMPTS, LONG))] == [*map(everything, expected)]
        assert drafts(llm)[0] > drafts(llm)[1]


@pytest.mark.parametrize("always", [False, True])
async def test_a_row_that_fails_beside_drafts_is_tried_again_without(plain, llm, monkeypatch, always):
    expected = await run(plain, PROMPTS[1], LONG)
    ops = llm._core._executor.runner.ops
    draw = ops.sample

    def fail_at_position_24(logits, settings, out):
        draw(logits, settings, out)
        if always or len(out) > 1:
            out[settings[:, 2] == 24] = NO_TOKEN

    monkeypatch.setattr(ops, "sample", fail_at_position_24)
    foretell(llm, [expected], honesty=1, longest=100)
    if always:
        with pytest.raises(EngineGenerateError, match="not finite"):
            await run(llm, PROMPTS[1], LONG)
    else:
        assert everything(await run(llm, PROMPTS[1], LONG)) == everything(expected)
    assert drafts(llm)[0]


async def test_an_engine_that_is_not_exact_never_drafts(tiny_model):
    async with AsyncLLM(tiny_model, backend="reference") as llm:
        assert (llm.exact, llm._core.scheduler._drafter) == (False, None)


async def test_the_same_bits_on_the_real_model(real_model):
    text = "The lighthouse keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in his log. "
    prompt = text + text.replace("weather", "wind") + text.replace("wrote", "noted") + "The lighthouse keeper"
    async with AsyncLLM(real_model) as llm:
        for params in (replace(GREEDY, max_tokens=24), replace(SEEDED, max_tokens=24, temperature=0.6)):
            llm._core.scheduler._drafter = None
            expected = await run(llm, prompt, params)
            llm._core.scheduler._drafter = Speculator(lambda inputs: lambda rows: 1 + rows / 20, [NgramProposer()])
            assert everything(await run(llm, prompt, params)) == everything(expected)
        drafted, accepted = drafts(llm)
        assert drafted > accepted > 10


def test_drafts_preempt_nobody():
    """Two sequences of two blocks fill the pool, and a wrong draft reaches for a third."""
    simulation = Simulation(num_blocks=4)
    guessed, other = simulation.add([1] * 3, max_tokens=12), simulation.add([2], max_tokens=5)
    simulation.scheduler._drafter = oracle = Oracle(None)
    oracle.draft = lambda step: {0: [99] * 6} if 4 <= guessed.planned <= 7 else {}
    while other not in simulation.finished:
        simulation.plan()
        simulation.complete()
    assert (simulation.scheduler.preemptions, simulation.rejected) == (0, 6 + 6 + 6 + 1)


def test_a_guesser_quotes_runs_on_in_a_loop_and_learns_from_what_comes():
    tokens = [9, 9, 9, 1, 2, 3, 4, 5, 8, 1, 2]
    proposer = NgramIndex(tokens)
    proposer.catch_up(100)
    chances, guesses = zip(*islice(proposer.guesses(), 9), strict=True)
    assert (guesses, chances) == ((3, 4, 5, 8, 1, 2, 3, 4, 5), tuple(sorted(chances, reverse=True)))
    for token in range(100, 110):
        for tail in ([token], [1, 2]):
            tokens += tail
            proposer.catch_up(0)
    assert next(proposer.guesses())[0] < chances[0] / 2


def test_merged_guesses_follow_the_surest_proposer_that_still_agrees():
    short, long, other = [(0.8, 1), (0.2, 2)], [(0.5, 1), (0.25, 3), (0.125, 4)], [(0.6, 7), (0.6, 8)]
    assert [*merge_guesses([*map(iter, (short, long, other))])] == [(0.8, 1), (0.4, 3), (0.2, 4)]
    assert [*merge_guesses([iter([(0.0, 1), (0.0, 2)]), iter([])])] == [(0.0, 1)]


def test_a_long_prompt_is_indexed_a_little_at_a_time_and_after_its_first_token(config):
    timeline = Timeline(config)
    sequence = timeline.add(list(range(4096)), list(range(5000, 5020)))
    proposers = timeline.quotes._indexes
    timeline.run(8)
    assert (len(timeline.times[sequence]), proposers) == (1, {})
    timeline.run(1)
    assert 0 < proposers[sequence]._indexed < 2 * MAX_INDEXED_PER_STEP
    timeline.run()
    assert not proposers


def test_all_indexes_together_keep_to_a_cap_and_to_the_latest_tokens(config):
    timeline = Timeline(config, int8, max_indexed_tokens=1000)
    for start in (0, 2000):
        prompt = list(range(start, start + 2000))
        timeline.add(prompt, [*range(9000 + start, 9040 + start), *prompt[-60:]])
    proposers, entries = timeline.quotes._indexes, []
    while timeline.run(1):
        entries.append(sum(len(proposer._followers) for proposer in proposers.values()))
    assert 1000 < max(entries) <= 3 * 1000
    assert sum(planned.drafted for inputs in timeline.steps for planned in inputs) > 60


def free_text(seed, length=200):
    """Words by Zipf's law, and now and then a short phrase again: guesses are right about as often as in prose."""
    rng, tokens = random.Random(seed), []
    while len(tokens) < length:
        start = rng.randrange(len(tokens) or 1)
        tokens += tokens[start : start + rng.randint(2, 3)] if rng.random() < 0.08 else [int(5000 ** rng.random())]
    return tokens


def speedup(config, seconds, cases, device="cpu"):
    def decoding(drafts):
        timeline = Timeline(config, seconds, device, drafts)
        sequences = [timeline.add(*case) for case in cases]
        timeline.run()
        return timeline.now - timeline.times[sequences[0]][0]

    return decoding(False) / decoding(True)


@pytest.mark.parametrize(("seconds", "device"), [(cpu, "cpu"), (int8, "cpu"), (gpu, "cuda")])
def test_a_rewrite_takes_under_half_the_steps_time(config, seconds, device):
    text = free_text(0)
    edited = [7000 + index if index % 20 == 0 else token for index, token in enumerate(text)]
    assert speedup(config, seconds, [(text, edited)], device) > 2


@pytest.mark.parametrize("streams", [1, 4, 32])
@pytest.mark.parametrize("seconds", [cpu, int8, partial(cpu, floor=0)], ids=["cpu", "int8", "no row is free"])
def test_free_text_loses_next_to_nothing(config, seconds, streams):
    assert speedup(config, seconds, [(free_text(-seed, 30), free_text(seed + 1)) for seed in range(streams)]) > 0.98


def test_it_backs_off_where_drafts_are_slow_and_returns_when_they_are_not(config):
    launch = [0.2]
    timeline = Timeline(config, lambda inputs: gpu(inputs, launch[0]), "cuda")
    sequence = timeline.add([1, 2, 3, 4] * 20, [1, 2, 3, 4] * 5000)
    timeline.run(2000)
    assert sum(inputs[0].drafted > 0 for inputs in timeline.steps) == 3
    launch[0] = 0
    timeline.run(13_000)
    assert timeline.steps[-2][0].drafted > 8
    assert len(sequence.tokens) == sequence.max_length


def test_text_with_nothing_to_guess_keeps_two_steps_in_flight(config):
    timeline = Timeline(config)
    timeline.add(list(range(30)), list(range(100, 200)))
    timeline.run()
    assert [list(inputs[0].tokens) for inputs in timeline.steps[1:]] == [[PENDING_TOKEN]] * 99


def test_a_late_mask_costs_a_draft_but_not_the_later_ones():
    simulation = Simulation()
    simulation.scheduler._drafter = Oracle(partial(expected_tokens, stops=False), honesty=1)
    sequence = simulation.add([1, 2], max_tokens=60, guide=SlowGuide(random.Random(0)))
    while sequence not in simulation.finished:
        simulation.run()
        sequence.guide.arrive()
    assert (sequence.tokens, sequence.may_draft) == (expected_tokens(sequence), True)
    assert min(simulation.deferred_drafts, simulation.accepted) > 2
