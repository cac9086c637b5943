"""2,000 requests through every kind of trouble at once."""

import asyncio
import gc
import random
from collections import Counter
from dataclasses import replace

from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.engine.offload import race
from asyncllm.engine.offload.load import ChunkLoad
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.mocks import MockLmcacheServer
from tests.engine.helpers import (
    GREEDY,
    SEEDED,
    bits,
    chunks,
    errors,
    metric,
    outputs,
    random_prompt,
    sources,
    store_metric,
    until,
    until_idle,
)

CLIENTS, ROUNDS, REQUESTS = 10, 8, 25
PARAMS = [replace(GREEDY, max_tokens=6), replace(SEEDED, max_tokens=20)]


def add_faults(server, rng):
    def some(count):
        return set(rng.sample(range(1, 3000), count))

    for kind in ("cut", "corrupt", "evict", "refuse"):
        server.inject(kind, on=("get", "put"), nth=some(50))
        server.inject(kind, on="exist", nth=some(10))
    server.inject("delay", on=("get", "put", "exist"), nth=some(100), seconds=0.03)
    server.inject("stall", on=("get", "put", "exist"), nth=some(4), at=0.5)


def live_objects():
    gc.collect()
    return Counter(map(type, gc.get_objects()))


async def test_no_failure_no_differing_bit_and_nothing_left(engine, reference, mock_server, monkeypatch, tune):
    monkeypatch.setenv(race.GRACE_VARIABLE, "15")
    tune(back_off_seconds=(0.001, 0.01), call_seconds=0.3)
    rng = random.Random(0)
    prompts = [random_prompt(length, seed) for seed in range(8) for length in (20, 48, 75, 127)]
    expected = [await reference(*prompts, params=params) for params in PARAMS]
    ended = Counter()

    async def client(rng):
        for _ in range(REQUESTS):
            prompt, kind = rng.randrange(len(prompts)), int(rng.random() < 0.2)
            skips = {f"skip_{verb}_prefix_cache": rng.random() < 0.03 for verb in ("reading", "writing")}
            stream = await llm.submit(prompts[prompt], replace(PARAMS[kind], **skips))
            if rng.random() < 0.1:
                await asyncio.sleep(rng.random() / 50)
                stream.close()
            result = (await outputs(stream))[-1]
            ((tokens, logprobs),), ((all_tokens, all_logprobs),) = bits(result), expected[kind][prompt]
            count = len(tokens) if result.outputs[0].finish_reason == "abort" else None
            assert (tokens, logprobs) == (all_tokens[:count], all_logprobs[:count])
            ended[result.outputs[0].finish_reason] += 1

    async def kill(server):
        await asyncio.sleep(rng.random() / 5)
        await asyncio.to_thread(server.stop)
        await asyncio.sleep(0.02)
        await asyncio.to_thread(server.start)

    with MockLmcacheServer(scheme="lmcache") as far:
        servers, counts = [mock_server, far], []
        for server in servers:
            add_faults(server, rng)
        stores = ["mem://?max_size=100kB", mock_server.url, far.url]
        async with engine(
            kv_store=stores, kv_chunk_size=64, num_gpu_blocks_override=28, max_num_batched_tokens=40
        ) as llm:
            for round_ in range(ROUNDS):
                if round_ == ROUNDS - 2:  # on a busy machine the far tier wins no race, so these rounds wait for it
                    settings = llm._engine.offload._settings
                    llm._engine.offload._settings = settings._replace(rules=settings.rules._replace(grace_seconds=1.0))
                clients = [client(random.Random(rng.random())) for _ in range(CLIENTS)]
                await asyncio.gather(kill(servers[round_ % 2]), *clients)
                await until_idle(llm)
                await until(
                    lambda: not llm._engine.offload._tasks and not metric(llm, "asyncllm_pool_live_blocks", pool="host")
                )
                if round_ in (1, ROUNDS - 1):
                    for server in servers:
                        server._state.calls.clear()
                    counts.append(live_objects())

            assert (ended.total(), ended.keys()) == (2000, {"length", "abort"})
            assert sum(sources(llm)) == metric(llm, "vllm:prompt_tokens_total")
            assert (
                min(*sources(llm), metric(llm, "vllm:num_preemptions_total"), errors(llm), chunks(llm, "corrupt")) > 0
            )
            assert all(store_metric(llm, "hit_tokens_total", tier=name) for name in ("mem://", *stores[1:]))
            core, offload = llm._core, llm._engine.offload
            assert not any((core.tracker._requests, core.tracker._answers, llm._preparing))
            assert not any((offload._saves, offload._loads))
            assert not any((core.scheduler._pending_prefixes._producers, core.scheduler._pending_prefixes._deferred))
            early, late = counts
            assert max(late[kind] - early[kind] for kind in (Sequence, ChunkLoad, ChunkCopy)) <= CLIENTS
            assert late.total() - early.total() < 1500  # less than one object a request
