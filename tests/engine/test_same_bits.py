"""A request's tokens and logprobs don't depend on the path that it takes through the engine."""

from dataclasses import replace

import pytest

from asyncllm import AsyncLLM
from tests.engine.helpers import GREEDY, SEEDED, bits, metric, random_prompt, run, run_all, sources
from tests.lmcache_server import real_tcp_server

PENALIZED = replace(SEEDED, repetition_penalty=1.3, frequency_penalty=0.5, prompt_logprobs=2)


@pytest.fixture(params=["mock", "disk", "real"])
def store_url(request, tmp_path):
    if request.param == "real":
        with real_tcp_server() as server:
            yield server.url
    else:
        yield request.getfixturevalue("mock_server").url if request.param == "mock" else tmp_path.as_uri()


@pytest.mark.parametrize("params", [GREEDY, SEEDED, PENALIZED], ids=["greedy", "seeded", "penalized"])
async def test_alone_batched_chunked_preempted_and_after_a_local_hit(tiny_model, params):
    def everything(results):
        return [(bits(result), result.prompt_logprobs) for result in results]

    params = replace(params, max_tokens=40)
    prompts = [random_prompt(length, seed=length) for length in (100, 1, 15, 16, 17, 33, 64, 70)]
    async with AsyncLLM(tiny_model, enable_prefix_caching=False) as llm:
        alone = everything([await run(llm, prompt, params) for prompt in prompts])
    async with AsyncLLM(tiny_model) as llm:
        assert everything(await run_all(llm, prompts, params)) == alone
        assert everything(await run_all(llm, prompts, params)) == alone
        assert sources(llm)[1] > 0 or params.prompt_logprobs
    async with AsyncLLM(tiny_model, max_num_batched_tokens=7) as llm:
        assert everything(await run_all(llm, prompts, params)) == alone
    for caching in (True, False):
        async with AsyncLLM(tiny_model, num_gpu_blocks_override=12, enable_prefix_caching=caching) as llm:
            assert everything(await run_all(llm, prompts, params)) == alone
            assert metric(llm, "vllm:num_preemptions_total") > 0


@pytest.mark.usefixtures("certain_hits")
async def test_after_a_remote_hit_at_every_boundary_and_split(tiny_model, store_url):
    options = {"kv_store": store_url, "kv_chunk_size": 32}
    hits = {15: 0, 31: 16, 48: 47, 32: 31, 33: 32, 65: 64, 100: 96}
    cases = [
        (random_prompt(length, seed=length), params, hits[length]) for length in hits for params in (GREEDY, SEEDED)
    ]
    async with AsyncLLM(tiny_model, enable_prefix_caching=False) as llm:
        references = [bits(await run(llm, prompt, params)) for prompt, params, _ in cases]
    async with AsyncLLM(tiny_model, **options) as llm:
        await run_all(llm, [prompt for prompt, _, _ in cases])

    async with AsyncLLM(tiny_model, enable_prefix_caching=False, **options) as llm:
        for (prompt, params, hit), reference in zip(cases, references, strict=True):
            result = await run(llm, prompt, params)
            assert (result.num_cached_tokens, bits(result)) == (hit, reference)

    async with AsyncLLM(tiny_model, **options) as llm:
        prompt, params, _ = cases[-1]
        for local in (16, 32, 48):
            assert await llm.reset_prefix_cache()
            await run(llm, [*prompt[:local], 0], replace(GREEDY, max_tokens=1))
            before = sources(llm)
            assert bits(await run(llm, prompt, params)) == references[-1]
            assert [now - then for now, then in zip(sources(llm), before, strict=True)] == [4, local, 96 - local]


@pytest.mark.usefixtures("certain_hits")
async def test_on_the_real_model(real_model, tmp_path):
    text = "The lighthouse keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in his log. "
    prompt, params = text * 3 + "Then, one night, he", replace(SEEDED, max_tokens=20)
    store = {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 32}
    async with AsyncLLM(real_model, **store) as llm:
        alone, local = [await run(llm, prompt, params) for _ in range(2)]
        assert (local.num_cached_tokens, bits(local)) == (64, bits(alone))
    async with AsyncLLM(real_model, **store, num_gpu_blocks_override=8, max_num_batched_tokens=24) as llm:
        remote = await run(llm, prompt, params)
        assert (remote.num_cached_tokens, bits(remote)) == (64, bits(alone))
        *_, crowded = await run_all(
            llm, ["Once upon a time", "1, 2, 3,", {"prompt": prompt, "cache_salt": "x"}], params
        )
        assert (crowded.num_cached_tokens, bits(crowded)) == (0, bits(alone))
        assert metric(llm, "vllm:num_preemptions_total") > 0
