"""A model with windows on LMCache's real servers, which must take objects of every part's sizes."""

import pytest

from asyncllm import AsyncLLM
from tests.engine.helpers import bits, errors, random_prompt, run, until_idle
from tests.windowed import poison, write_model


@pytest.fixture(params=["real_tcp", "real_zmq"])
def url(request):
    return request.getfixturevalue(request.param).url


async def test_both_parts_of_chunks_and_tails_come_back_with_the_same_bits(url, tmp_path, certain_hits):
    # The servers outlive this test, so the salt keeps each run's objects apart.
    prompt, results = {"prompt_token_ids": random_prompt(180), "cache_salt": tmp_path.name}, []
    args = write_model(tmp_path, "gemma3") | {"kv_store": url, "kv_chunk_size": 64, "num_gpu_blocks_override": 20}
    for _ in range(2):
        async with poison(AsyncLLM(**args)) as llm:
            results.append(await run(llm, prompt))
            await until_idle(llm)
            assert errors(llm) == 0
    assert [result.num_cached_tokens for result in results] == [0, 176]
    assert bits(results[0]) == bits(results[1])
