"""Checks that the weights fit, and sizes the KV pool from what they leave."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.host import Memory
from asyncllm.ops.state_plan import StatePlan
from asyncllm.types.errors import StartupError
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.messages import SequenceInput
from asyncllm.worker.runner import Runner

GIB = 2**30
HOST_KV_BYTES = 4 * GIB
# Host memory that is kept out of the KV pool, for the server's open requests and a step's buffers.
HOST_RESERVE_BYTES = GIB + GIB // 4
HOST_REMEDY = (
    "raise the limit (the container's, or ulimit -v), or use a smaller model, a GGUF file or --quantization int8"
)
# Left free on a GPU, for what the trial step does not use: kernels that load on first use, and chunks being copied.
DEVICE_RESERVE_BYTES = GIB // 2
STAGED_CHUNKS = 4


class PoolSettings(NamedTuple):
    blocks: int | None  # `num_gpu_blocks_override`
    nbytes: int | None  # `kv_cache_memory_bytes`
    utilization: float  # `gpu_memory_utilization`
    chunk_tokens: int  # 0 without a store
    adapter_bytes: int = 0  # what the adapters' slots have set aside
    ranks_on_device: int = 1  # how many ranks share the device's memory, each with a pool of this size


def estimate_weight_bytes(matrix_elements: int, weight_format: WeightFormat) -> int:
    return matrix_elements * weight_format.nbytes(1024, 1024) // 1024**2  # a size that no format has to pad


def check_weights_fit(ops: Ops, needed: int) -> None:
    """Only host memory needs this check. A GPU's allocation fails with an error, but a cgroup kills in silence."""
    if not ops.profile().uses_host_memory:
        return
    if needed > (memory := ops.memory()).available:
        raise StartupError(
            f"too little memory: the weights need {needed / GIB:.1f} GiB, and {memory.available / GIB:.1f} of "
            f"{memory.total / GIB:.1f} GiB are available. Free some, {HOST_REMEDY}"
        )


def check_pool_size(blocks: int | None, nbytes: int | None, layout: PoolLayout) -> None:
    """For a size that the user has given, so that one that is too small is refused before the weights are read."""
    block_bytes = layout.padded_token_bytes * layout.block_size
    if asked := (blocks or 0) * block_bytes or nbytes:
        if layout.state_blocks:
            check_state_fits(layout, asked // block_bytes)
        elif asked < block_bytes:
            raise StartupError(f"kv_cache_memory_bytes is {asked}, and one block needs {block_bytes}")


def count_blocks(
    settings: PoolSettings, ops: Ops, layout: PoolLayout, before_loading: Memory, peak: Callable[[], Memory]
) -> int:
    """How many blocks of every layer fit. The pool has that many for each cache group, though any may use them all.

    `peak` runs the largest step and measures the memory. It is only needed on a GPU.
    """
    block_bytes = layout.padded_token_bytes * layout.block_size
    if asked := (settings.blocks or 0) * block_bytes or settings.nbytes:
        if asked > (left := ops.memory().available // settings.ranks_on_device):
            raise StartupError(
                f"too little device memory for a KV pool of {asked / GIB:.1f} GiB, as there are only "
                f"{left / GIB:.1f} beside the weights: lower --kv-cache-memory-bytes or --num-gpu-blocks-override"
            )
        return asked // block_bytes
    if ops.profile().uses_host_memory:
        return max(_host_pool_bytes(ops.memory()) // settings.ranks_on_device // block_bytes, 1)

    total, free = before_loading
    used = free - peak().available + DEVICE_RESERVE_BYTES + STAGED_CHUNKS * settings.chunk_tokens * layout.token_bytes
    allowed = min(int(settings.utilization * total), free)
    blocks = (allowed - used) // settings.ranks_on_device // block_bytes
    if blocks < 1:
        slots = (
            f". The adapters' slots take {settings.adapter_bytes / GIB:.1f} GiB of that: lower --max-loras or "
            "--max-lora-rank, or give --lora-target-modules"
        )
        state = f", one recurrent state {layout.state_blocks * block_bytes} bytes more" if layout.state_blocks else ""
        raise StartupError(
            f"too little device memory for a KV pool: the weights and a full step need "
            f"{used / GIB:.1f} GiB{state}, and {allowed / GIB:.1f} of {total / GIB:.1f} GiB may be "
            f"used. Raise --gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs"
            + (slots if settings.adapter_bytes else "")
        )
    return blocks


def check_state_fits(layout: PoolLayout, blocks: int) -> None:
    if blocks <= layout.state_blocks:
        raise StartupError(
            f"the KV pool has {blocks} blocks ({blocks * layout.block_bytes} bytes), but one sequence's recurrent "
            f"state takes {layout.state_blocks} ({layout.state_blocks * layout.block_bytes} bytes), and its KV one "
            f"more for each {layout.block_size} tokens: raise --kv-cache-memory-bytes, --num-gpu-blocks-override or "
            "--gpu-memory-utilization"
        )


def memory_after_largest_step(executor: ThreadExecutor[Runner], ops: Ops, limits: StepLimits) -> Memory:
    """Every row writes to block 0, so a pool of one block is enough. The executor is stopped afterwards."""
    try:
        length = min(limits.rows, limits.context)
        blocks = array("i", [0] * -(-length // limits.block_size))
        layout = executor.runner.kv.layout
        others, state = [blocks] * (len(layout.groups) - 1), StatePlan(None, array("i", [0] * layout.state_blocks))
        inputs: list[SequenceInput] = []
        for index in range(min(limits.rows // length, limits.sequences)):
            targets = [0] * min(length, limits.logit_rows - sum(one.logit_rows for one in inputs))
            prompt = SequenceInput(index, [0] * length, 0, blocks, None, targets, prompt_top=1)
            inputs.append(prompt._replace(other_blocks=others, state=state))
        executor.submit(inputs).result()
        return ops.memory(release_cached=False)
    finally:
        executor.stop()


def _host_pool_bytes(memory: Memory) -> int:
    """If the reserve would leave little or nothing, the pool still gets a quarter of the available memory."""
    left = memory.available
    return min(HOST_KV_BYTES, memory.total // 4, max(left - HOST_RESERVE_BYTES, left // 4))
