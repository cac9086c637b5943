"""Never slower: a sound store is waited for, and any other is outrun."""

import asyncio
from array import array

import pytest

from asyncllm import StartupError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.tiers import lookup_batcher
from asyncllm.connectors.tiers.breaker import TRIP_FAILURES, CircuitBreaker
from asyncllm.connectors.tiers.tier import TierLimits
from asyncllm.engine.offload import race
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.worker.messages import SequenceInput
from tests.engine.helpers import (
    GREEDY,
    NEVER,
    PROMPT,
    bits,
    chunks,
    cold_run,
    gated,
    random_prompt,
    run,
    sources,
    store_metric,
    until,
    until_idle,
)
from tests.engine.scheduling.simulation import Simulation, SlowOffload, expected_tokens
from tests.engine.scheduling.timeline import PROFILES


@pytest.fixture
def document():
    """Sixteen chunks and a question, which take four seconds to compute."""
    simulation = Simulation(num_blocks=300, rows=512, block_size=16)
    offload = SlowOffload(simulation, chunk_blocks=16, token_seconds=0.001)
    sequence = simulation.add([1] * 4096 + [2] * 32, max_tokens=1)
    simulation.run()
    return simulation, offload, sequence


@pytest.fixture
def impatient(monkeypatch, tune):
    """The default grace, and no deadline to come to the rescue."""
    monkeypatch.delenv(race.GRACE_VARIABLE, raising=False)
    tune(call_seconds=NEVER)


def spans(simulation):
    return [(planned.start, len(planned.tokens)) for step in simulation.history for planned in step]


def test_a_store_that_is_well_ahead_of_a_recompute_keeps_the_cores(document):
    simulation, offload, sequence = document
    for index in reversed(range(16)):
        offload.now += 0.1
        simulation.run()
        offload.deliver(index)
    simulation.run()
    assert (spans(simulation), sequence.tokens) == ([(4096, 32)], expected_tokens(sequence))


def test_a_silent_store_costs_the_grace_and_seven_percent_and_the_steps_then_grow(document):
    simulation, offload, sequence = document
    offload.now = 0.03 + 0.07 * 4.096 - 0.001
    assert not simulation.plan()
    offload.now += 0.002
    simulation.run()
    assert [rows for _, rows in spans(simulation)] == [64, 64, 128, 256, *[512] * 7, 32]
    assert (sequence.tokens, offload.offers) == (expected_tokens(sequence), {})


def test_a_slow_load_and_the_steps_meet_in_the_middle(document):
    simulation, offload, sequence = document
    for index in reversed(range(8, 16)):
        offload.now += 1
        simulation.plan()
        offload.deliver(index)
        simulation.complete()
    simulation.run()
    assert sum(rows for _, rows in spans(simulation)) + sequence.remote_tokens == 4128
    assert (sequence.remote_tokens, sequence.tokens) == (7 * 256, expected_tokens(sequence))


def test_a_load_that_lands_under_a_step_takes_only_the_blocks_behind_it(document):
    simulation, offload, sequence = document
    offload.now = 1
    simulation.plan()
    offload.arrive(next(iter(offload.offers)), offload.chunk(0))
    simulation.check_writers()
    offload.deliver()
    simulation.run()
    assert (spans(simulation), sequence.tokens) == ([(0, 64), (4096, 32)], expected_tokens(sequence))


@pytest.mark.parametrize("token_seconds", [0.001, 0.00035])
def test_no_step_queues_behind_the_first_against_a_late_load(token_seconds):
    simulation = Simulation(num_blocks=300, rows=2048, block_size=16)
    offload = SlowOffload(simulation, chunk_blocks=16, token_seconds=token_seconds)
    sequence = simulation.add([1] * 4096 + [2] * 32, max_tokens=1)
    simulation.run()
    offload.now = 1
    assert (bool(simulation.plan()), bool(simulation.plan())) == (True, False)
    offload.deliver()
    simulation.run()
    assert (spans(simulation)[1:], sequence.tokens) == ([(4096, 32)], expected_tokens(sequence))


def test_what_has_landed_buys_no_long_wait_for_the_last_chunk(document):
    simulation, offload, _ = document
    offload.deliver(*range(1, 16))
    offload.now = 0.03 + 0.256 / 2 + 0.001
    assert simulation.plan()


def test_the_cost_model_starts_below_the_truth_and_follows_the_fastest_long_step(tiny_model):
    cost_model = StepCostModel(ModelSpec(ModelConfig.read(find_folder(tiny_model))).cost, PROFILES["cpu"])
    assert 0 < cost_model.token_seconds < 1e-5
    for rows, seconds in ((512, 1.024), (1, 0.0001), (256, 5.0)):
        cost_model.record_step([SequenceInput(0, [1] * rows, 0, array("i"), None)], seconds)
    assert cost_model.token_seconds == 0.002


def test_the_breaker_trips_backs_off_and_closes_only_on_the_kind_of_call_that_failed(monkeypatch):
    clock, breaker = [0.0], CircuitBreaker()
    monkeypatch.setattr("asyncllm.connectors.tiers.breaker.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    waits = []
    for _ in range(10):
        breaker.fail(transfer=True)
        waits.append(round(breaker.wait_seconds, 1))
        clock[0] += 10
    assert waits == [0, 0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    breaker.succeed(transfer=False)
    assert breaker.is_tripped
    breaker.succeed(transfer=True)
    assert not breaker.is_tripped


@pytest.mark.parametrize("command", ["connect", "exist", "get"])
async def test_the_first_request_outruns_a_stalled_store(engine, stored, mock_server, impatient, command):
    stall = mock_server.inject("stall", on=command)
    async with engine() as llm, asyncio.timeout(30):
        assert (bits(await run(llm, PROMPT)), sources(llm)) == (stored, (100, 0, 0))
        stall.clear()


async def test_bytes_that_come_after_the_steps_are_thrown_away(engine, stored, mock_server, impatient):
    stall = mock_server.inject("stall", on="get", at=0.5)
    async with engine() as llm:
        with gated(llm._core._executor.runner._program, "run") as gate:
            request = asyncio.create_task(run(llm, PROMPT))
            await until(lambda: gate.reached.is_set() and stall.hits)
        assert bits(await request) == stored
        stall.clear()
        await until(lambda: chunks(llm, "late") == stall.hits)
        assert (chunks(llm, "loaded"), bits(await run(llm, PROMPT))) == (0, stored)


async def test_a_load_that_is_late_still_supplies_what_the_steps_have_not_reached(
    engine, stored, mock_server, impatient
):
    stall = mock_server.inject("stall", on="get")
    async with engine(max_num_batched_tokens=24) as llm:
        with gated(llm._core._executor.runner._program, "run") as gate:
            request = asyncio.create_task(run(llm, PROMPT))
            await until(gate.reached.is_set)
            stall.clear()
            await until(lambda: chunks(llm, "loaded") == 4)
        assert (bits(await request), sources(llm)) == (stored, (36, 0, 64))


@pytest.mark.usefixtures("certain_hits")
async def test_a_half_open_store_is_not_waited_for_and_a_sound_answer_restores_it(engine, stored, mock_server, tune):
    tune(call_seconds=NEVER, back_off_seconds=(0, 0))
    refusal = mock_server.inject("refuse", on="exist")
    async with engine(enable_prefix_caching=False, kv_role="kv_consumer") as llm, asyncio.timeout(30):
        for _ in range(TRIP_FAILURES):
            await run(llm, PROMPT)
        refusal.clear()
        stall = mock_server.inject("stall", on="exist")
        assert (bits(await run(llm, PROMPT)), store_metric(llm, "breaker_state")) == (stored, 1)
        stall.clear()
        await until(lambda: not store_metric(llm, "breaker_state"))
        assert (await run(llm, PROMPT)).num_cached_tokens == 96
        await until_idle(llm)


def test_a_bad_grace_is_refused_at_start(engine, monkeypatch):
    monkeypatch.setenv(race.GRACE_VARIABLE, "-1")
    with pytest.raises(StartupError, match="ASYNCLLM_KV_GRACE_MS must be a whole number"):
        engine()


async def test_a_chunk_that_lands_buys_time_for_its_own_load_and_later_ones(engine, mock_server, monkeypatch, tune):
    tune(call_seconds=NEVER)
    prompts = [random_prompt(40, seed) for seed in range(3)]
    await cold_run(engine, prompts[1])
    async with engine() as llm:
        llm._core._cost_model.token_seconds = 1.0
        mock_server.inject("stall", on="get", nth=1)
        known = llm._engine.offload.format.keys(prompts[1], None).of(range(16))

        async def all_or_never(_, keys):
            return [True] * len(keys) if known in keys else await asyncio.Event().wait()

        monkeypatch.setattr(LmcacheTcpStore, "contains", all_or_never)
        monkeypatch.setattr(lookup_batcher, "MAX_KEYS", 0)  # in one call, all three prompts would get the same answer
        for prompt in prompts:
            await llm.submit(prompt, GREEDY)
        await asyncio.sleep(0)
        races = [load.race for load in llm._engine.offload._loads.values()]
        before = [each.deadline for each in races]
        await until(lambda: chunks(llm, "loaded"))
        assert [each.deadline > then for each, then in zip(races, before, strict=True)] == [False, True, True]


@pytest.mark.usefixtures("certain_hits")
async def test_a_store_whose_gets_failed_is_restored_though_the_steps_always_outrun_it(
    engine, stored, mock_server, tune
):
    tune(back_off_seconds=(0, 0), first_step_rows=len(PROMPT))
    refusal = mock_server.inject("refuse", on="get")
    async with engine(enable_prefix_caching=False, kv_role="kv_consumer") as llm:
        await run(llm, PROMPT)
        await until(lambda: not llm._engine.offload._tasks)
        assert store_metric(llm, "breaker_state") == 1
        refusal.clear()
        assert (await run(llm, PROMPT)).num_cached_tokens == 0
        await until(lambda: not llm._engine.offload._tasks)
        assert store_metric(llm, "breaker_state") == 0
        result = await run(llm, PROMPT)
        assert (result.num_cached_tokens, bits(result)) == (96, stored)


async def test_lookups_that_queue_behind_a_slow_store_end_with_their_requests(engine, mock_server, impatient):
    stall = mock_server.inject("stall", on="exist")
    async with engine(kv_role="kv_consumer") as llm:
        for seed in range(3 * TierLimits().parallel_calls):
            await run(llm, random_prompt(100, seed))
        stall.clear()
        await until(lambda: not llm._engine.offload._tasks)
        assert store_metric(llm, "call_seconds_count", call="lookup") == TierLimits().parallel_calls
