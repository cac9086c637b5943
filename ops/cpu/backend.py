"""The `Ops` interface over the C++ kernels. Each op's fields are those of its struct in `src/abi.h`."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import Batch, BatchBuffer
from asyncllm.ops.cpu.library import DTYPES, Calls, Counts, Field, Kernels, Kind
from asyncllm.ops.cpu.recording import Recording
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.host import Arena, allocate_huge, usable_cores
from asyncllm.ops.kernels import SAMPLE_SETTINGS, SILU, Activation
from asyncllm.ops.operands import AdapterStack, KVCache, KVLayout, Matrix
from asyncllm.ops.pool import DevicePool
from asyncllm.ops.program import Forward, Program, Scratch

LANES = 16


class _Recorder(threading.local):
    recording: Recording | None = None


class CpuOps(Ops):
    """`threads` defaults to the usable cores and `isa` to the best that the CPU has. Neither changes a bit."""

    name = "cpu"
    exact = True
    device = torch.device("cpu")
    activation_dtype = torch.float32
    _pack = Kind.PACK
    _embed = Kind.EMBED

    def __init__(self, dtype: torch.dtype, threads: int | None = None, isa: str | None = None) -> None:
        if dtype not in DTYPES:
            raise UnsupportedError(f"the CPU kernels hold weights in float32, bfloat16 or float16, not {dtype}")
        self.dtype = dtype
        self.pool = DevicePool()
        self.host_pool = DevicePool(allocate_huge)
        self.kernels = Kernels(usable_cores() if threads is None else threads, isa)
        self._arena = Arena()
        self._recorder = _Recorder()
        self._last_draw: tuple[Tensor, Tensor, Tensor, Calls] | None = None

    def prepare(self, layout: KVLayout, heads: int, varied: bool = False) -> None:
        super().prepare(layout, heads)
        if layout.block_size < LANES or layout.block_size % LANES:
            raise UnsupportedError(f"on the CPU, block_size must be a multiple of {LANES}, not {layout.block_size}")
        if layout.dtype != self.dtype:
            raise UnsupportedError(f"on the CPU, KV must be {self.dtype} like the weights, not {layout.dtype}")

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        return Matrix(self._arena.take(self.dtype, -(-outputs // LANES), inputs, LANES), outputs, inputs)

    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        if not 0 <= first_row <= matrix.outputs - len(rows):
            raise ValueError(f"{len(rows)} rows from row {first_row} don't fit a matrix of {matrix.outputs}")
        source = _checked(rows.contiguous(), len(rows), matrix.inputs, dtype=self.dtype)
        self._call(self._pack, len(rows), source, first_row, *_matrix(matrix))

    def adapter_outputs(self, outputs: int) -> int:
        return -(-outputs // LANES) * LANES

    def pack_adapter(self, half: Tensor) -> Tensor:
        return pad(half, (0, 0, 0, -len(half) % LANES)).reshape(-1, LANES, half.shape[1]).transpose(1, 2)

    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        self.prepare(layout, layout.kv_heads)
        layers, heads, head_size, block_size, dtype = layout
        page = (2, -(-head_size // LANES) * LANES, LANES)
        return KVCache(Arena().take(dtype, blocks, layers, heads, block_size // LANES, *page), layout, blocks)

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        out.numpy()[...] = values  # torch's own copy is slower, and lets go of the GIL

    def close(self) -> None:
        self.kernels.close()
        self._last_draw = None
        self._arena.close()
        super().close()

    def record(self, forward: Forward, buffer: BatchBuffer) -> Program:
        limits = buffer.limits
        recording = self._recorder.recording = Recording(self.kernels, self.pool, buffer)
        try:
            with Scratch(recording.pin, self.activation_dtype, 0) as scratch:
                forward(buffer.view(limits.rows, limits.sequences, limits.logit_rows), scratch)
        except BaseException:
            recording.close()
            raise
        finally:
            self._recorder.recording = None
        return recording

    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        rows = len(batch.tokens)
        self._call(
            self._embed,
            rows,
            batch.tokens,
            batch.drawn,
            *_matrix(table),
            float(scale),
            _checked(out, rows, table.inputs),
        )

    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        rows, width = residual.shape
        for tensor in (residual, out) if x is None else (x, residual, out):
            _checked(tensor, rows, width)
        bias = None if bias is None else _checked(bias, width)
        self._call(Kind.ADD_NORM, rows, x, residual, _checked(weight, width), bias, width, float(eps), out)

    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        (rows, width), (heads, head_size) = qkv.shape, weight.shape
        _checked(qkv, rows, max(width, heads * head_size))
        self._call(Kind.HEAD_NORM, rows, qkv, width, _checked(weight, heads, head_size), heads, head_size, float(eps))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        rows = len(x)
        bias = None if matrix.bias is None else _checked(matrix.bias, matrix.outputs)
        _checked(x, rows, matrix.inputs)
        self._linear(x, *_matrix(matrix), bias, _checked(out, rows, matrix.outputs))

    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        rows, width = len(batch.positions), (_query_heads(qkv, kv) + 2 * kv.layout.kv_heads) * kv.layout.head_size
        _checked(qkv, rows, width)
        rotated = _checked(rope, len(rope), min(rope.shape[1], kv.layout.head_size)).shape[1]
        self._call(
            Kind.ROPE_WRITE_KV, rows, batch.positions, batch.kv_slots, qkv, width, rope, rotated, *_layer(kv, layer)
        )

    def attention(
        self, batch: Batch, qkv: Tensor, kv: KVCache, layer: int, scale: float, window: int, out: Tensor, cap: float = 0
    ) -> None:
        rows, heads, head_size = len(batch.positions), _query_heads(qkv, kv), kv.layout.head_size
        _checked(qkv, rows, qkv.shape[1])
        _checked(out, rows, heads * head_size)
        tables = (batch.positions, batch.row_starts, batch.table_starts, batch.block_tables)
        floats = self.kernels.attention_scratch(rows * heads, kv.blocks * kv.layout.block_size, head_size)
        with self._scratch() as scratch:
            fields = (
                qkv,
                heads,
                *_layer(kv, layer),
                float(scale),
                float(cap),
                window,
                out,
                scratch.take(1, floats),
                floats,
            )
            self._call(Kind.ATTENTION, rows, *tables, *fields, sequences=len(batch.table_starts))

    def activate(self, x: Tensor, out: Tensor, curve: Activation = SILU) -> None:
        rows, width = out.shape
        gated = x.shape[1] != width
        _checked(x, rows, (1 + gated) * width)
        self._call(Kind.ACTIVATE, rows, x, width, gated, *map(float, curve), _checked(out, rows, width))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, vocab = logits.shape
        self._call(Kind.SOFT_CAP, rows, _checked(logits, rows, vocab), vocab, float(cap))

    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        rows, width = len(batch.logit_rows), x.shape[1]
        if recording := self._recorder.recording:
            recording.over_logit_rows = True
        _checked(x, len(batch.tokens), width)
        self._call(Kind.KEEP_ROWS, rows, batch.logit_rows, x, width, _checked(out, rows, width))

    def lora_shrink(self, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
        rows = len(x)
        source, a = (_checked(x, rows, stack.inputs), stack.inputs), _adapters(stack, stack.a, slots, rows)
        self._call(Kind.LORA_SHRINK, rows, *source, *a, float(scale), _checked(out, rows, stack.max_rank))

    def lora_lookup(self, batch: Batch, stack: AdapterStack, out: Tensor) -> None:
        rows = len(batch.tokens)
        source, a = (batch.tokens, batch.drawn, stack.inputs), _adapters(stack, stack.a, batch.adapter_slots, rows)
        self._call(Kind.LORA_LOOKUP, rows, *source, *a, _checked(out, rows, stack.max_rank))

    def lora_expand(self, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
        if offset < 0:
            raise ValueError(f"a window of columns can't start at {offset}")
        rows, width = out.shape
        source, b = (_checked(x, rows, stack.max_rank), stack.outputs), _adapters(stack, stack.b, slots, rows)
        self._call(Kind.LORA_EXPAND, rows, *source, *b, offset, add, width, _checked(out, rows, width))

    def log_softmax(self, logits: Tensor) -> None:
        rows, vocab = logits.shape
        self._call(Kind.LOG_SOFTMAX, rows, _checked(logits, rows, vocab), vocab)

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        """The sampler passes the same tensors step after step, and packing the call takes longer than making it."""
        rows, vocab = logits.shape
        last = self._last_draw
        if not (last and last[0] is logits and last[1] is settings and last[2] is out):
            _checked(logits, rows, vocab)
            _checked(settings, rows, SAMPLE_SETTINGS.itemsize // 4, dtype=torch.int32)
            _checked(out, rows, dtype=torch.int32)
            calls, scratch = Calls(), torch.empty(self.kernels.threads, vocab, dtype=torch.float32)
            calls.add(Kind.DRAW, self.dtype, False, logits, vocab, settings, out, scratch)
            self._last_draw = last = (logits, settings, out, calls)
        self.kernels.run(last[3], Counts(rows, 0, 0))

    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv(kv, blocks, chunk, to_chunk=True)

    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv(kv, blocks, chunk, to_chunk=False)

    def _linear(self, x: Tensor, *fields: Field) -> None:
        self._call(Kind.LINEAR, len(x), x, *fields)

    def _copy_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor, to_chunk: bool) -> None:
        if outside := [block for block in blocks if block >= kv.blocks or (to_chunk and block < 0)]:
            raise IndexError(f"block {outside[0]} is outside a pool of {kv.blocks}")
        _checked(chunk, *kv.layout.chunk_shape(len(blocks) * kv.layout.block_size), dtype=self.dtype)
        calls = Calls()
        calls.add(
            Kind.COPY_KV, self.dtype, False, *_cache(kv), torch.tensor(blocks, dtype=torch.int32), chunk, to_chunk
        )
        self.kernels.run_beside(calls, Counts(len(blocks), 0, 0))

    def _scratch(self) -> Scratch:
        recording = self._recorder.recording
        return Scratch(recording.pin if recording else self.pool, torch.float32, 0)

    def _call(self, kind: Kind, rows: int, *fields: Field, sequences: int = 0) -> None:
        if recording := self._recorder.recording:
            return recording.add(kind, self.dtype, rows, fields)
        calls = Calls()
        calls.add(kind, self.dtype, False, *fields)
        self.kernels.run(calls, Counts(rows, sequences, 0))


def _checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The kernels trust what they are given."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"expected {dtype} of {list(shape)}, not {tensor.dtype} of {list(tensor.shape)}")
    return tensor


def _matrix(matrix: Matrix) -> tuple[Field, ...]:
    return matrix.data, matrix.outputs, matrix.inputs


def _adapters(stack: AdapterStack, half: Tensor, slots: Tensor, rows: int) -> tuple[Field, ...]:
    return half, stack.ranks, *half.shape, stack.max_rank, _checked(slots, rows, dtype=torch.int32)


def _cache(kv: KVCache) -> tuple[Field, ...]:
    return kv.data, kv.layout.layers, kv.layout.kv_heads, kv.layout.head_size, kv.layout.block_size


def _layer(kv: KVCache, layer: int) -> tuple[Field, ...]:
    if not 0 <= layer < kv.layout.layers:
        raise IndexError(f"layer {layer} is outside a cache of {kv.layout.layers}")
    return *_cache(kv), layer


def _query_heads(qkv: Tensor, kv: KVCache) -> int:
    groups, rest = divmod(qkv.shape[1], kv.layout.kv_heads * kv.layout.head_size)
    if rest or groups < 3:
        raise ValueError(f"{qkv.shape[1]} columns are not whole query, key and value heads of {kv.layout}")
    return (groups - 2) * kv.layout.kv_heads
