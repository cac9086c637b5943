"""8-bit KV in the stores."""

import pytest

from asyncllm import AsyncLLM
from asyncllm.connectors.chunk import TRAILER_SIZE
from asyncllm.types.errors import StartupError
from tests.engine.helpers import PROMPT, cold_run, errors, run, store_metric, until_idle

pytestmark = pytest.mark.usefixtures("certain_hits")

STORED = 96


async def test_each_store_gives_back_the_same_bits_and_keeps_the_types_apart(engine, each_store):
    answers = []
    for dtype in "int8", "fp8":
        args = {"kv_store": each_store, "kv_chunk_size": 64, "kv_cache_dtype": dtype}
        (missed, computed), (hit, loaded) = [await cold_run(engine, **args) for _ in range(2)]
        assert (missed, hit, loaded) == (0, 64 if each_store == "plain://" else STORED, computed)
        answers.append(computed)
    assert answers[0] != answers[1]


async def test_it_takes_about_half_the_bytes_and_shares_nothing_with_16_bits(engine, caplog):
    written = {}
    for dtype in "auto", "int8":
        with caplog.at_level("INFO"):
            llm = engine(kv_cache_dtype=dtype)
        async with llm:
            assert (await run(llm, PROMPT)).num_cached_tokens == 0
            await until_idle(llm)
            written[dtype] = store_metric(llm, "bytes_total", direction="write") - 6 * TRAILER_SIZE
            (info,) = (one for one in llm.registry.collect() if one.name == "vllm:cache_config_info")
            assert (info.samples[0].labels["cache_dtype"], errors(llm)) == (dtype, 0)
    # Keys and values of two layers. Two heads of 64 take 256 bytes, or 128 with two scales and 8 bytes of padding.
    assert written == {"auto": STORED * 4 * 256, "int8": STORED * 4 * 144}
    assert caplog.text.count("bfloat16, int8 KV, exact") == 1


@pytest.mark.parametrize(("first", "second"), [("auto", "bfloat16"), ("fp8", "fp8_per_token_head")])
async def test_two_names_of_one_type_share_their_kv(engine, first, second):
    assert [(await cold_run(engine, kv_cache_dtype=name))[0] for name in (first, second)] == [0, STORED]


async def test_memory_gives_back_the_same_bits(engine):
    async with engine(kv_store="mem://", kv_cache_dtype="int8") as llm:
        computed = await run(llm, PROMPT)
        await until_idle(llm)
        await llm.reset_prefix_cache()
        loaded = await run(llm, PROMPT)
    assert (loaded.cached_tokens_by_tier["mem://"], loaded.outputs) == (STORED, computed.outputs)


def test_a_16_bit_type_must_be_the_models_own(tiny_model):
    with pytest.raises(StartupError, match="kv_cache_dtype is float16, but the model runs in bfloat16"):
        AsyncLLM(tiny_model, kv_cache_dtype="float16")
