import asyncio
import gc
import shutil
import weakref
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import EngineGenerateError, LoRARequest, VLLMValidationError
from asyncllm.kvcache.identity import scoped_salt
from asyncllm.lora import registry
from asyncllm.mocks import MockLmcacheServer
from tests.adapters import run_mixed
from tests.engine.helpers import (
    ENDLESS,
    GREEDY,
    PROMPT,
    bits,
    gated,
    metric,
    outputs,
    random_prompt,
    run,
    until,
    until_idle,
)

CHUNK = random_prompt(270)  # the mock's chunks have 256 tokens
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
async def expected(engine, adapters):
    """The bits of PROMPT under each adapter, and then under none."""
    async with engine(enable_prefix_caching=False) as llm:
        return [bits(await run(llm, PROMPT, lora_request=one)) for one in (*adapters, None)]


def in_use(llm):
    (family,) = (one for one in llm.registry.collect() if one.name == "vllm:lora_requests_info")
    return family.samples[0].labels["running_lora_adapters"], family.samples[0].labels["waiting_lora_adapters"]


async def test_local_kv_is_keyed_by_contents(engine, adapters, own_folder, expected):
    async with engine() as llm:
        copy = LoRARequest("copy", 9, own_folder)
        results = [await run(llm, PROMPT, lora_request=one) for one in (None, *adapters[:2], copy)]
        assert [one.num_cached_tokens for one in results] == [0, 0, 0, 96]
        assert [*map(bits, results)] == [expected[index] for index in (3, 0, 1, 0)]
        assert results[1].lora_request == results[1].outputs[0].lora_request == adapters[0]
        forged = {"prompt_token_ids": PROMPT, "cache_salt": scoped_salt(None, llm.loras["copy"].digest)}
        assert bits(await run(llm, forged)) == expected[3]


@pytest.mark.parametrize(("scheme", "shared"), [("lm", False), ("lm", True), ("lmcache", True)])
async def test_stored_kv_is_keyed_by_contents(engine, adapters, scheme, shared, certain_hits):
    choices = [*adapters[:2], None]
    async with engine(enable_prefix_caching=False) as llm:
        expected = [bits(await run(llm, CHUNK, lora_request=one)) for one in choices]
    with MockLmcacheServer(scheme=scheme) as server:
        store = {"kv_store": server.url, "kv_share_with_vllm": shared}
        for index, cached in ((2, 0), (0, 0), (1, 0), (0, 256), (2, 256)):
            async with engine(**store, kv_hash_algorithm="sha256") as llm:
                result = await run(llm, CHUNK, lora_request=choices[index])
            assert (result.num_cached_tokens, bits(result)) == (cached, expected[index])


async def test_prefetch_chat_and_encode_take_an_adapter(engine, adapters, expected, certain_hits):
    async with engine(kv_store="mem://", kv_chunk_size=32) as llm:
        assert await llm.prefetch(PROMPT, lora_request=adapters[0]) == 3
        await until_idle(llm)
        assert await llm.reset_prefix_cache()
        assert (await run(llm, PROMPT)).num_cached_tokens == 0
        warm = await run(llm, PROMPT, lora_request=adapters[0])
        assert (warm.num_cached_tokens, bits(warm)) == (96, expected[0])

        messages = [{"role": "user", "content": "Hi"}]
        chat = (await outputs(llm.chat(messages, GREEDY, lora_request=adapters[1])))[-1]
        assert bits(chat) == bits(await run(llm, await llm.render_chat(messages), lora_request=adapters[1]))
        vectors = [(await anext(llm.encode(PROMPT, lora_request=one))).outputs.data for one in (None, adapters[0])]
        assert not torch.allclose(*vectors)


async def test_a_running_request_keeps_its_weights(engine, folders, own_folder, expected):
    long, own = replace(GREEDY, max_tokens=600), LoRARequest("own", 1, own_folder)
    async with engine(max_loras=2) as llm:
        undisturbed = bits(await run(llm, PROMPT, long, lora_request=own))
        stream = await llm.submit(PROMPT, long, lora_request=own)
        await anext(stream)
        with gated(llm._core._executor.runner._sampler, "sample"):
            shutil.copy(f"{folders[1]}/{WEIGHTS}", own_folder)
            assert not await llm.add_lora(own)
            assert await llm.add_lora(replace(own, load_inplace=True))
        assert await llm.reset_prefix_cache(reset_running_requests=True)
        assert bits(await run(llm, PROMPT, lora_request=own)) == expected[1]
        assert await llm.remove_lora(1)
        assert bits((await outputs(stream))[-1]) == undisturbed
        assert metric(llm, "vllm:num_preemptions_total") == 1
        assert (await llm.list_loras(), await llm.remove_lora(1)) == (set(), False)


async def test_other_weights_are_never_served_under_an_adapters_name(engine, adapters, own_folder, expected):
    own = LoRARequest("own", 9, own_folder)
    async with engine() as llm:
        await llm.add_lora(own)
        with pytest.raises(VLLMValidationError, match="lora_int_id 9 belongs to 'own'"):
            await run(llm, PROMPT, lora_request=replace(adapters[1], lora_int_id=9))
        await llm.add_lora(adapters[2])  # pushes it out of host memory
        shutil.copy(f"{adapters[1].lora_path}/{WEIGHTS}", own_folder)
        with pytest.raises(EngineGenerateError, match="files have changed"):
            await run(llm, PROMPT, lora_request=own)
        assert bits(await run(llm, PROMPT, lora_request=adapters[2])) == expected[2]


async def test_those_who_wait_for_a_slot_are_neither_overtaken_nor_in_the_way(engine, adapters, expected):
    async with engine() as llm:
        holder = await llm.submit([5], ENDLESS, lora_request=adapters[0])
        await anext(holder)
        with gated(llm._core._executor.runner._sampler, "sample"):
            waiter = await llm.submit(PROMPT, GREEDY, lora_request=adapters[1])
            aborted = await llm.submit(PROMPT, GREEDY, "gone", lora_request=adapters[2])
            late = await llm.submit([5], ENDLESS, lora_request=adapters[0])
        await llm.abort("gone")
        assert (await anext(aborted)).outputs[0].finish_reason == "abort"
        assert bits(await run(llm, PROMPT)) == expected[3]
        assert in_use(llm) == ("adapter1", "adapter1,adapter2")
        assert metric(llm, "vllm:num_requests_waiting") == 2
        holder.close()
        assert bits((await outputs(waiter))[-1]) == expected[1]
        assert not (await anext(late)).finished
        late.close()


async def test_a_slow_read_stalls_nothing_else(engine, adapters, expected):
    async with engine() as llm:
        with gated(registry, "read_adapter") as gate:
            adapted = asyncio.gather(*(run(llm, PROMPT, lora_request=adapters[0]) for _ in range(2)))
            await until(gate.reached.is_set)
            assert bits(await run(llm, PROMPT)) == expected[3]
        assert [*map(bits, await adapted)] == [expected[0]] * 2


async def test_a_pinned_adapter_keeps_its_slot(engine, adapters, expected):
    async with engine() as llm:
        assert not await llm.pin_lora(1)
        await run(llm, PROMPT, lora_request=adapters[0])
        assert await llm.pin_lora(1)
        with pytest.raises(EngineGenerateError, match="slots are pinned"):
            await run(llm, PROMPT, lora_request=adapters[1])
        with pytest.raises(VLLMValidationError, match="slots are pinned"):
            await llm.pin_lora(2)
        await llm.remove_lora(1)
        assert bits(await run(llm, PROMPT, lora_request=adapters[1])) == expected[1]


async def test_500_adapters_over_8_slots(engine, own_folder, tmp_path, monkeypatch):
    class Watched(dict):
        __hash__ = object.__hash__

    def watched_read(*args, **options):
        weights, digest = read(*args, **options)
        weights = weights._replace(pairs=Watched(weights.pairs))
        alive.add(weights.pairs)
        counts.append(len(alive))
        return weights, digest

    alive, counts, read = weakref.WeakSet(), [], registry.read_adapter
    monkeypatch.setattr(registry, "read_adapter", watched_read)
    tensors = {key: one for key, one in load_file(own_folder / WEIGHTS).items() if "0.self_attn.v_proj" in key}
    requests, short = [], replace(GREEDY, max_tokens=2)
    for number in range(1, 501):
        (folder := tmp_path / str(number)).mkdir()
        shutil.copy(own_folder / "adapter_config.json", folder)
        save_file({key: one + torch.randn(one.shape) * 0.1 for key, one in tensors.items()}, folder / WEIGHTS)
        requests.append(LoRARequest(str(number), number, folder))
    async with engine(max_loras=8, max_cpu_loras=12, enable_prefix_caching=False) as llm:
        for request in requests:
            await llm.add_lora(request)
        results = await asyncio.gather(*(run(llm, [5, 6], short, lora_request=one) for one in requests))
        assert len({str(bits(one)) for one in results}) == len(await llm.list_loras()) == 500
        for request, result in zip(requests[::25], results[::25], strict=True):
            assert bits(await run(llm, [5, 6], short, lora_request=request)) == bits(result)
        assert max(counts) <= 12 + 8 + 1
        assert in_use(llm) == ("", "")
    gc.collect()
    assert not alive


def test_a_step_without_an_adapter_runs_no_lora_op(tiny_model, folders, monkeypatch):
    monkeypatch.setattr("asyncllm.ops.reference.backend.ReferenceOps.lora_shrink", lambda *_, **__: calls.append(1))
    calls = []
    run_mixed(tiny_model, [PROMPT], [None], {"backend": "reference", "device": "cpu"})
    assert not calls
    run_mixed(tiny_model, [PROMPT], folders[:1], {"backend": "reference", "device": "cpu"})
    assert calls


async def test_a_caller_cannot_spell_an_adapters_salt_on_lmcache(engine, adapters, certain_hits):
    with MockLmcacheServer(scheme="lmcache") as server:
        store = {"kv_store": server.url, "kv_share_with_vllm": True}
        async with engine(**store) as llm:
            await run(llm, CHUNK, lora_request=adapters[0])
            salt = sha256(scoped_salt(None, llm.loras["adapter1"].digest).encode()).hexdigest()
        async with engine(**store) as llm:
            forged = await run(llm, {"prompt_token_ids": CHUNK, "cache_salt": f"asyncllm-{salt}"})
            own = await run(llm, CHUNK, lora_request=adapters[0])
            assert (forged.num_cached_tokens, own.num_cached_tokens) == (0, 256)
