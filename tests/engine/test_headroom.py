"""Unused KV blocks are made resident ahead of their use."""

import ctypes
import mmap

from asyncllm.engine import headroom
from tests.engine.helpers import PROMPT, bits, random_prompt, run, until

MIB = 2**20


def resident_bytes(llm):
    data = llm._core._executor.runner.kv.caches[0].data
    pages = (ctypes.c_ubyte * (data.nbytes // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(data.data_ptr()), len(pages) * mmap.PAGESIZE, pages)
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


async def test_it_is_bounded_and_follows_the_blocks_in_use_without_changing_them(engine, reference, monkeypatch, tune):
    tune(headroom_idle_seconds=0)
    monkeypatch.setattr(headroom, "MAX_BYTES", 3 * MIB)
    async with engine(kv_store="mem://", kv_chunk_size=256, kv_cache_memory_bytes=32 * MIB) as llm:
        assert 3 * MIB <= resident_bytes(llm) <= 4 * MIB  # the system may round up to huge pages of 2 MiB
        await run(llm, PROMPT)
        await run(llm, random_prompt(2048, seed=1))  # a token takes 1 KiB
        await until(lambda: 5 * MIB <= resident_bytes(llm) <= 6 * MIB)
        assert [bits(await run(llm, PROMPT))] == await reference(PROMPT)


async def test_an_engine_that_never_loads_has_as_much_as_it_last_used(engine, tune):
    tune(headroom_idle_seconds=0)
    async with engine(kv_role="kv_producer", kv_cache_memory_bytes=32 * MIB) as llm:
        assert resident_bytes(llm) == 0
        await run(llm, random_prompt(2100, seed=1))
        await until(lambda: resident_bytes(llm) > 4 * MIB)
        assert resident_bytes(llm) <= 6 * MIB
