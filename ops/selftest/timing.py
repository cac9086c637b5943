"""Times each kernel beside the bandwidth that bounds it."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch

from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.selftest.states import RecurrentShape
from asyncllm.ops.selftest.trials import LATENT_HEAD_SIZE, PAGE_OP_NAMES, Trials, TrialShape

MIB = 2**20


class Bandwidth(NamedTuple):
    """What plain copies reach, in bytes a second."""

    memory: float  # reads and writes both count
    to_host: float
    from_host: float

    def bounding(self, name: str) -> float:
        copies = dict.fromkeys(("gather_kv", "gather_pages"), self.to_host)
        copies |= dict.fromkeys(("scatter_kv", "scatter_pages"), self.from_host)
        return copies.get(name, self.memory)


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """The median time of a call. A GPU's calls are queued ten at a time, which hides their launches."""
    calls = 10 if device.type == "cuda" else 1
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def measure_bandwidth(ops: Ops) -> Bandwidth:
    source = torch.randint(
        256, ((1024 if ops.device.type == "cuda" else 256) * MIB,), dtype=torch.uint8, device=ops.device
    )
    target = torch.empty_like(source)
    block = ops.host_pool.get(32 * MIB)
    near, far = source[: block.size], block.memory
    try:
        return Bandwidth(
            memory=2 * source.nbytes / seconds(lambda: target.copy_(source), ops.device),
            to_host=far.nbytes / seconds(lambda: far.copy_(near, non_blocking=True), ops.device),
            from_host=far.nbytes / seconds(lambda: near.copy_(far, non_blocking=True), ops.device),
        )
    finally:
        ops.host_pool.put(block)


def measure_kernel(
    ops: Ops, name: str, encoding: Encoding | None = None, kv_dtype: torch.dtype | None = None
) -> tuple[float, int]:
    """The seconds and bytes of one call, at Llama-3-8B's widths and with more data than any cache holds."""
    gpu = ops.device.type == "cuda"
    shape = TrialShape(KVLayout(1, 8, 128, 16, kv_dtype or ops.dtype), 32, 4096, 14336, [(0, 32768 if gpu else 1024)])
    if name in ("gather_kv", "scatter_kv", *PAGE_OP_NAMES):
        shape = shape._replace(layout=shape.layout._replace(layers=32), spans=[(0, 256)])
    elif name == "linear":
        shape = shape._replace(
            outputs=128256 if gpu else 65536 if encoding else 16384, spans=[(0, 1)], encoding=encoding
        )
    elif name == "attention":
        shape = shape._replace(spans=[(4095, 1)] * (32 if gpu else 4))
    elif name == "latent_attention":
        layout = shape.layout._replace(kv_heads=1, head_size=LATENT_HEAD_SIZE)
        shape = shape._replace(layout=layout, heads=16, spans=[(8191, 1)] * (64 if gpu else 4))
    elif name == "gated_delta":  # a decode step of Qwen3.5-4B
        recurrent = RecurrentShape(key_heads=16, value_heads=32, key_size=128, value_size=128, page_floats=2**17)
        shape = shape._replace(recurrent=recurrent, spans=[(1, 1)] * (128 if gpu else 16))
    elif name == "grouped_linear":
        shape = shape._replace(outputs=14336 if gpu else 4096, spans=[(0, 1)], experts=8)
    elif name in ("log_softmax", "sample"):
        shape = shape._replace(outputs=128256, spans=[(0, 256 if gpu else 8)])
    elif name in ("lora_shrink", "lora_expand"):
        shape = shape._replace(width=65536, spans=[(0, 1)] * (256 if gpu else 32))
    elif name == "embed":
        shape = shape._replace(outputs=shape.spans[0][1])
    with closing(Trials(ops, shape)) as trials:
        trial = getattr(trials, name)()
        return seconds(trial.run, ops.device), trial.nbytes
