"""Checks that the weights fit, and sizes the KV pool from what they leave."""

from array import array

import torch

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.kvcache.paged import PagedKV
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.weights import matrix_elements
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.cpu.host import HostMemory, host_memory
from asyncllm.ops.operands import KVLayout
from asyncllm.types.errors import StartupError
from asyncllm.worker.messages import SequenceInput
from asyncllm.worker.runner import Runner

GIB = 2**30
HOST_KV_BYTES = 4 * GIB
# On the CPU, for the server's budget of request bytes, and a step's buffers.
HOST_RESERVE_BYTES = GIB + GIB // 4
HOST_REMEDY = "raise the limit (the container's, or ulimit -v), or use a smaller model or --quantization int8"
# On a GPU, for what the profiling step does not run: kernels loaded on first use, and a chunk for each copy thread.
DEVICE_RESERVE_BYTES = GIB // 2
STAGED_CHUNKS = 4


def check_weights_fit(config: ModelConfig, ops: Ops) -> None:
    """Past a cgroup's limit no allocation fails: the kernel kills the process, with no message."""
    if ops.device.type != "cpu":
        return
    sample = ops.new_matrix(64, 64)  # each back end has its own format
    needed = matrix_elements(config) * sample.data.nbytes // (sample.outputs * sample.inputs)
    if needed > (memory := host_memory()).available:
        raise StartupError(
            f"too little memory: the weights need {needed / GIB:.1f} GiB, and {memory.available / GIB:.1f} of "
            f"{memory.total / GIB:.1f} GiB are available. Free some, {HOST_REMEDY}"
        )


def count_blocks(args: AsyncEngineArgs, model: Decoder, layout: KVLayout, limits: StepLimits, free_before: int) -> int:
    """`free_before` is what `free_bytes` gave before the weights were loaded."""
    block_bytes = layout.token_bytes * layout.block_size
    if asked := (args.num_gpu_blocks_override or 0) * block_bytes or args.kv_cache_memory_bytes:
        if asked < block_bytes:
            raise StartupError(f"kv_cache_memory_bytes is {asked}, and one block needs {block_bytes}")
        if asked > (left := free_bytes(model.ops.device)):
            raise StartupError(
                f"too little device memory for a KV pool of {asked / GIB:.1f} GiB, as there are only "
                f"{left / GIB:.1f} beside the weights: lower --kv-cache-memory-bytes or --num-gpu-blocks-override"
            )
        return asked // block_bytes
    if model.ops.device.type == "cpu":
        return max(_host_pool_bytes(host_memory()) // block_bytes, 1)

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
        return host_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _host_pool_bytes(memory: HostMemory) -> int:
    """Where the reserve would leave little or nothing, the pool still gets a quarter of what there is."""
    left = memory.available
    return min(HOST_KV_BYTES, memory.total // 4, max(left - HOST_RESERVE_BYTES, left // 4))


def _free_during_largest_step(model: Decoder, layout: KVLayout, limits: StepLimits) -> int:
    ops = model.ops
    runner = Runner(model, PagedKV(ops, layout, 1), limits)
    try:
        length = min(limits.rows, limits.context)
        blocks = array("i", [0] * -(-length // limits.block_size))
        works: list[SequenceInput] = []
        for index in range(min(limits.rows // length, limits.sequences)):
            scored = [0] * min(length, limits.logit_rows - sum(work.logit_rows for work in works))
            works.append(SequenceInput(index, [0] * length, 0, blocks, None, scored, scored_top=1))
        runner.submit(works).result()
        return torch.cuda.mem_get_info(ops.device)[0]
    finally:
        runner.stop()
