"""Sizes the KV pool."""

import os
from array import array
from pathlib import Path

import torch

from asyncllm.args import AsyncEngineArgs
from asyncllm.engine.plan import Work
from asyncllm.engine.runner import Runner
from asyncllm.errors import StartupError
from asyncllm.kvcache.paged import PagedKV
from asyncllm.models.decoder import Decoder
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.interface import KVLayout

GIB = 2**30
HOST_KV_BYTES = 4 * GIB
# On a GPU, for what the profiling step does not run: kernels loaded on first use, and a chunk for each copy thread.
DEVICE_RESERVE_BYTES = GIB // 2
STAGED_CHUNKS = 4


def count_blocks(args: AsyncEngineArgs, model: Decoder, layout: KVLayout, limits: StepLimits, free_before: int) -> int:
    """`free_before` is what `free_bytes` gave before the weights were loaded."""
    block_bytes = layout.token_bytes * layout.block_size
    if asked := (args.num_gpu_blocks_override or 0) * block_bytes or args.kv_cache_memory_bytes:
        if asked < block_bytes:
            raise StartupError(f"kv_cache_memory_bytes is {asked}, and one block needs {block_bytes}")
        if asked > free_before:
            raise StartupError(
                f"too little device memory for a KV pool of {asked / GIB:.1f} GiB, as there are only "
                f"{free_before / GIB:.1f}: lower --kv-cache-memory-bytes or --num-gpu-blocks-override"
            )
        return asked // block_bytes
    if model.ops.device.type == "cpu":
        return max(min(HOST_KV_BYTES, free_before // 4) // block_bytes, 1)

    used = free_before - _free_during_largest_step(model, layout, limits)
    used += DEVICE_RESERVE_BYTES + bool(args.kv_stores) * STAGED_CHUNKS * args.kv_chunk_size * layout.token_bytes
    total = torch.cuda.mem_get_info(model.ops.device)[1]
    allowed = min(int(args.gpu_memory_utilization * total), free_before)
    blocks = (allowed - used) // block_bytes
    if blocks < 1:
        raise StartupError(
            f"too little device memory for a KV pool: the weights and a full step need "
            f"{used / GIB:.1f} GiB, and {allowed / GIB:.1f} of {total / GIB:.1f} GiB may be "
            f"used. Raise --gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs"
        )
    return blocks


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _host_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _free_during_largest_step(model: Decoder, layout: KVLayout, limits: StepLimits) -> int:
    ops = model.ops
    runner = Runner(model, PagedKV(ops, layout, 1), limits)
    try:
        length = min(limits.rows, limits.context)
        blocks = array("i", [0] * -(-length // limits.block_size))
        works: list[Work] = []
        for index in range(min(limits.rows // length, limits.sequences)):
            scored = [0] * min(length, limits.logit_rows - sum(work.logit_rows for work in works))
            works.append(Work(index, [0] * length, 0, blocks, None, scored, scored_top=1))
        runner.submit(works).result()
        return torch.cuda.mem_get_info(ops.device)[0]
    finally:
        runner.stop()


def _host_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            return min(physical, int(Path(limit_file).read_text()))
        except (OSError, ValueError):
            continue
    return physical
