"""What an engine takes of the GPU's memory, and when."""

import asyncio

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.types.errors import StartupError
from tests.families import write_family
from tests.gpu.support import ENGINE, PROMPTS
from tests.oracle import finish, run_together

pytestmark = [pytest.mark.alone, pytest.mark.no_rehearsal]


def test_captures_and_replays_ask_the_driver_for_no_memory(model, monkeypatch):
    from asyncllm.ops.cuda.driver import DriverRuntime

    allocations, in_captures = [], []
    allocate, capture = DriverRuntime.allocate_device, DriverRuntime.capture

    def count():
        return len(allocations) + torch.cuda.memory_stats()["num_device_alloc"]

    def counted(launches):
        before = count()
        launches()
        in_captures.append(count() - before)

    monkeypatch.setattr(DriverRuntime, "allocate_device", lambda self, n: allocations.append(n) or allocate(self, n))
    monkeypatch.setattr(DriverRuntime, "capture", lambda self, launches: capture(self, lambda: counted(launches)))

    async def run():
        async with AsyncLLM(model, **ENGINE) as llm:
            await finish(llm, PROMPTS[0])
            before = count()
            await asyncio.gather(*(finish(llm, p, max_tokens=2 + i, logprobs=None) for i, p in enumerate(PROMPTS)))
            return count() - before

    assert asyncio.run(run()) == 0
    assert set(in_captures) == {0}


def test_the_kv_pool_fills_its_share_of_memory_and_closing_returns_it(model):
    run_together(model, PROMPTS[:1], ENGINE)  # the libraries' own memory stays for good

    async def run():
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        async with AsyncLLM(model, gpu_memory_utilization=0.3) as llm:
            await finish(llm, PROMPTS[0], prompt_logprobs=5)
            assert 0.3 * total - 2**30 < free - torch.cuda.mem_get_info()[0] <= 0.3 * total
        assert free - torch.cuda.mem_get_info()[0] < 2**28

    asyncio.run(run())


def test_the_kv_pool_leaves_room_for_the_slots(tmp_path):
    model = write_family(tmp_path, "llama", torch.bfloat16)

    async def pool_bytes(**engine_args):
        async with AsyncLLM(
            str(model), device="cuda", max_num_seqs=8, gpu_memory_utilization=0.2, **engine_args
        ) as llm:
            (info,) = (one for one in llm.registry.collect() if one.name == "vllm:cache_config_info")
            return int(info.samples[0].labels["num_gpu_blocks"]) * 16 * 512

    plain = asyncio.run(pool_bytes())
    # A slot of rank 256 takes 2 MiB in this model.
    assert plain - asyncio.run(pool_bytes(enable_lora=True, max_loras=1024, max_lora_rank=256)) > 2**30


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"gpu_memory_utilization": 0.001}, "too little device memory.*--gpu-memory-utilization"),
        ({"kv_cache_memory_bytes": 2**41}, "too little device memory"),
    ],
)
def test_too_little_is_refused_with_a_remedy(tiny_model, engine_args, message):
    with pytest.raises(StartupError, match=message):
        AsyncLLM(tiny_model, device="cuda", **engine_args)
