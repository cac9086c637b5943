"""The ops on a GPU: which kernel each one launches, on what grid."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.ops.backend import Download, Ops
from asyncllm.ops.batch import Batch, BatchBuffer
from asyncllm.ops.cuda import attention, grouped_lora, matmul, quantized, recurrent, scaled_kv
from asyncllm.ops.cuda.graphs import GraphProgram
from asyncllm.ops.cuda.row_tiles import Grouping
from asyncllm.ops.cuda.runtime import (
    MAX_THREADS,
    PACK,
    PACK_BYTES,
    USE_REFERENCE,
    WARP,
    Argument,
    Direction,
    Grid,
    Macros,
    Runtime,
    whole_packs,
    whole_warps,
)
from asyncllm.ops.cuda.workspace import Workspace
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.formats.encoding import GROUP, Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN, PlainRows
from asyncllm.ops.kernels import MAX_EXPERTS, SILU, Activation, GateFunction
from asyncllm.ops.operands import (
    AdapterStack,
    Convolution,
    DeltaRule,
    KVCache,
    KVLayout,
    Matrix,
    MatrixStack,
    Router,
    StatePool,
)
from asyncllm.ops.pool import Allocation, DevicePool
from asyncllm.ops.program import Forward, Program, Scratch
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.check import Check, failing_checks, failing_ops, failing_quantized_ops
from asyncllm.ops.selftest.trials import COMMON_OP_NAMES
from asyncllm.ops.selftest.usage import checks_for

logger = logging.getLogger(__name__)

THREADS = 256
NORM_PACKS_PER_THREAD = 2  # kNormPacksPerThread in rows.cu
EXPAND_OUTPUTS_PER_THREAD = 4  # kOutputsPerThread in lora.cu
GATE_FUNCTIONS = ("softplus", "sigmoid", "silu")  # GateFunction in rows.cu
PAGE_FLOATS_PER_THREAD = 16
LOADS = ("scatter_kv", "scatter_pages")
# A step with more rows than this is mostly prefill, where neighbouring rows share an adapter and can be grouped.
UNGROUPED_ROWS = 256
HEAD_SIZES = range(16, max(attention.TILES) + 1, 16)
# Up to this many rows, our matmul reads weights faster than cuBLAS, so it serves even when exactness is off.
FEW_ROWS = 32
# Pinning memory takes a millisecond, so the small copies of a step share a few sizes.
SMALLEST_STAGING_BYTES = 1 << 16


class CudaOps(Ops):
    """Weights and KV are laid out as in `reference`, which can therefore stand in for any one kernel."""

    name = "cuda"
    fill_matrix = staticmethod(ReferenceOps.fill_matrix)
    fill_quantized = staticmethod(ReferenceOps.fill_quantized)

    def __init__(self, runtime: Runtime, dtype: torch.dtype, *, exact: bool = False, graphs: bool = True) -> None:
        if dtype.itemsize != 2:
            raise UnsupportedError("the CUDA kernels take bfloat16 or float16: pass one as --dtype, or --device cpu")
        self.device = runtime.device
        self.dtype = self.activation_dtype = dtype
        self.exact = exact
        self.formats = [PlainRows(dtype)]
        self.pool = DevicePool(runtime.allocate_device)
        self.host_pool = DevicePool(runtime.allocate_pinned)
        self.runtime = runtime
        self._chunk_pool = DevicePool(runtime.allocate_device)
        # One product may need its reordered inputs and its lists of tiles at once, so the lists have their own memory.
        self._workspace, self._tile_lists = Workspace(runtime), Workspace(runtime)
        self._groups_adapters = not exact
        self._checked_encodings: set[Encoding] = set()
        self._checks_done: list[Check] = []
        self._graphs = graphs and not self.pool.bypass

    def prepare(self, layout: KVLayout, heads: int, beyond_llama: bool = False) -> None:
        if layout.head_size not in HEAD_SIZES:
            raise UnsupportedError(f"head size {layout.head_size} is not a multiple of 16 up to 512: {USE_REFERENCE}")
        self._replace(failing_ops(self, layout, heads, beyond_llama, COMMON_OP_NAMES))

    def prepare_encoding(self, encoding: Encoding) -> None:
        if encoding not in self._checked_encodings:
            quantized.check_encoding(encoding)
            self._checked_encodings.add(encoding)
            faults = failing_quantized_ops(self, encoding)
            self._replace((name, f"{fault}, with weights of {encoding}") for name, fault in faults)

    def _replace(self, faults: Iterable[tuple[str, str]]) -> None:
        for name, fault in faults:
            if self.exact:
                remedy = "run without --exact and without a draft model"
                raise UnsupportedError(f"the CUDA kernel for {name} failed its check ({fault}): {remedy}")
            logger.warning("The CUDA kernel for %s failed its check (%s); the slow reference replaces it", name, fault)
            stand_in = getattr(ReferenceOps, name)
            setattr(self, name, partial(_run_to_end, self.runtime, stand_in) if name in LOADS else stand_in)
            self.replaced_kernels = [*self.replaced_kernels, name]
            self._graphs = False  # reference ops read values back to the host, which a capture forbids

    def bind_thread(self) -> None:
        self.runtime.use_step_stream()

    def allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """It comes straight from the driver, because torch would keep the memory after the engine has closed."""
        return self.runtime.allocate_device(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def new_matrix(self, outputs: int, inputs: int, format_name: str = PLAIN) -> Matrix:
        whole_packs(inputs)
        return super().new_matrix(outputs, inputs, format_name)

    def new_stack(
        self, count: int, outputs: int, inputs: int, stored: WeightFormat, input_order: Tensor | None = None
    ) -> MatrixStack:
        whole_packs(inputs)
        _check_experts(count)
        return super().new_stack(count, outputs, inputs, stored, input_order)

    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        return KVCache(self.allocate(layout.dtype, *layout.chunk_shape(blocks * layout.block_size)), layout, blocks)

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        block = self._staging(values.nbytes)
        staged = block.view(out.dtype, *out.shape)
        staged.numpy()[...] = values
        out.copy_(staged, non_blocking=True)
        self.host_pool.put(block, self.runtime.fence())

    def download(self, values: Tensor) -> Download:
        block = self._staging(values.nbytes)
        staged = block.view(values.dtype, *values.shape)
        staged.copy_(values, non_blocking=True)

        def read() -> npt.NDArray[Any]:
            result = staged.numpy().copy()
            self.host_pool.put(block)
            return result

        return Download(self.runtime.fence(), read)

    def pools(self) -> dict[str, DevicePool]:
        return {"scratch": self.pool, "pinned": self.host_pool, "chunks": self._chunk_pool}

    def close(self) -> None:
        self._workspace.clear()
        self._tile_lists.clear()
        super().close()

    def record(self, forward: Forward, buffer: BatchBuffer, decodes: bool = True) -> Program:
        most = buffer.limits.rows

        def run_padding(rows: int) -> None:
            with Scratch(self.pool, self.dtype, most) as scratch:
                forward(buffer.load([], padding=rows), scratch)

        checks = [check for check in checks_for(self, partial(run_padding, 1)) if check not in self._checks_done]
        self._checks_done += checks
        self._replace(failing_checks(self, checks))
        # A kernel is compiled at its first launch. Let that be now, and not while a request waits. A stack's tile
        # depends on each matrix's share of the rows, and doubling the rows meets every tile whatever that share is.
        doublings = (1 << power for power in range(4, most.bit_length()))
        row_counts = {min(rows, most) for rows in (*matmul.row_counts_of_every_tile(), *quantized.TILES, *doublings)}
        with self.runtime.on_capture_stream():
            for rows in sorted(row_counts, reverse=True):  # the largest first, so that workspaces need not grow
                run_padding(rows)
        if self._graphs:  # only an exact engine speculates. A short prompt is replayed as a draft is
            drafts = self.exact or not decodes
            return GraphProgram(self.runtime, self.pool, self.dtype, forward, buffer, drafts=drafts)
        return super().record(forward, buffer)

    def over_choices(self, count: int) -> Self:
        """Neighbouring choices have different adapters, so there is nothing to gain from grouping their rows."""
        ops = copy.copy(self)
        ops._groups_adapters = False
        return ops

    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        if isinstance(table.format, Packed):
            arguments = (table.data, table.input_order, batch.tokens, batch.sampled, out, table.inputs, float(scale))
            threads, macros = 4 * -(-table.inputs // GROUP), quantized.embedding_macros(table.format.encoding)
            return self._launch("packed_embed.unpack_rows", out, threads, *arguments, macros=macros)
        width = table.inputs // PACK
        self._launch("rows.gather_rows", out, width, table.data, batch.tokens, batch.sampled, out, width, float(scale))

    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        width = x.shape[1] // PACK
        self._launch("rows.gather_rows", out, width, x, batch.logit_rows, None, out, width, 1.0)

    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        width = out.shape[1] // PACK
        if width > NORM_PACKS_PER_THREAD * MAX_THREADS:
            raise UnsupportedError(f"a hidden size of {out.shape[1]} is too wide: pass --backend reference")
        threads = -(-width // NORM_PACKS_PER_THREAD)
        self._launch_block_per_row("rows.add_norm", out, threads, x, residual, weight, bias, out, width, float(eps))

    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float, first_column: int = 0) -> None:
        heads, packs, width = weight.shape[0], whole_packs(weight.shape[1]), whole_packs(qkv.shape[1])
        tensors = (qkv.narrow(1, whole_packs(first_column) * PACK, weight.numel()), weight)
        if packs > WARP:
            grid, threads = (len(qkv), heads), min(whole_warps(packs), THREADS)
            self.runtime.launch("rows.long_head_norm", self.dtype, grid, threads, (*tensors, width, packs, float(eps)))
        else:
            lanes = 1 << (packs - 1).bit_length()
            self._launch("rows.head_norm", qkv, heads * lanes, *tensors, width, heads, packs, lanes, float(eps))

    def add_scale(self, x: Tensor | None, out: Tensor, scale: float) -> None:
        if x is None and out.dtype == torch.float32:
            return self._launch_over_logits("rows.scale_logits", out, scale)
        width = whole_packs(out.shape[1])
        self._launch("rows.add_scale", out, width, x, out, width, float(scale))

    def gather_columns(self, x: Tensor, columns: Tensor, out: Tensor, first_column: int = 0) -> None:
        self._gather_columns(x, columns, Grouping(len(x)), _columns(out, first_column, len(columns)))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, first_column: int = 0) -> None:
        self._multiply(x, matrix, Grouping(len(x)), _columns(out, first_column, matrix.outputs))

    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        _check_rope(rope, kv.layout.head_size)
        if kv.layout.is_scaled:
            return scaled_kv.rope_write_kv(self.runtime, batch, qkv, rope, kv, layer)
        self._rotate(batch, qkv, rope, kv.layout.head_size, kv.layout.kv_heads, kv.data[:, layer])

    def rotate(self, batch: Batch, x: Tensor, rope: Tensor, head_size: int) -> None:
        _check_rope(rope, head_size)
        self._rotate(batch, x, rope, head_size, 0, None)

    def scale_by_position(self, batch: Batch, x: Tensor, scales: Tensor, columns: int) -> None:
        count = whole_packs(columns)
        self._launch("rows.scale_by_position", x, count, x, scales, batch.positions, whole_packs(x.shape[1]), count)

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        kv: KVCache,
        layer: int,
        scale: float,
        window: int,
        out: Tensor,
        cap: float = 0,
        sinks: Tensor | None = None,
    ) -> None:
        attention.attention(
            self.runtime, self._workspace, batch, qkv, kv, layer, scale, out, window=window, cap=cap, sinks=sinks
        )

    def latent_attention(
        self, batch: Batch, queries: Tensor, kv: KVCache, layer: int, scale: float, out: Tensor
    ) -> None:
        attention.attention(self.runtime, self._workspace, batch, queries, kv, layer, scale, out, latent=True)

    def short_conv(
        self, batch: Batch, x: Tensor, convolution: Convolution, states: StatePool, offset: int, out: Tensor
    ) -> None:
        recurrent.short_conv(self.runtime, batch, x, convolution, states, offset, out)

    def gated_delta(
        self, batch: Batch, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: StatePool, offset: int, out: Tensor
    ) -> None:
        recurrent.gated_delta(self.runtime, batch, qkv, gates, rule, states, offset, out)

    def gate(self, x: Tensor, gates: Tensor, function: GateFunction, columns: range | None = None) -> None:
        gates = gates if columns is None else _columns(gates, columns.start, len(columns))
        width, run = whole_packs(x.shape[1]), x.shape[1] // gates.shape[1]
        sizes = (width, gates.stride(0), 1 if run == 1 else whole_packs(run) * PACK)
        self._launch("rows.gate", x, width, x, gates, *sizes, GATE_FUNCTIONS.index(function))

    def activate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        width = out.shape[1] // PACK
        gated = x.shape[1] != out.shape[1]
        self._launch("rows.activate", out, width, x, out, width, gated, *map(float, activation))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch_over_logits("rows.soft_cap", logits, cap)

    def route(self, logits: Tensor, router: Router, choices: Tensor, weights: Tensor) -> None:
        experts = logits.shape[1]
        _check_experts(experts)
        tensors = (logits, router.choice_bias, router.expert_scales, choices, weights)
        sizes = (experts, router.top_k, router.groups, router.top_groups)
        settings = (router.scoring == "softmax", router.normalize, float(router.epsilon), float(router.scale))
        self._launch_block_per_row("experts.route", logits, experts, *tensors, *sizes, *settings)

    def grouped_linear(
        self, x: Tensor, stack: MatrixStack, choices: Tensor | None, out: Tensor, first_column: int = 0
    ) -> None:
        top_k = len(stack) if choices is None else choices.shape[1]
        grouping = Grouping(len(out) // top_k, top_k, len(stack), choices, self._tile_lists)
        self._multiply(x, stack, grouping, _columns(out, first_column, stack.outputs))

    def add_choices(self, x: Tensor, weights: Tensor, add: bool, out: Tensor) -> None:
        width = whole_packs(out.shape[1])
        self._launch("experts.add_choices", out, width, x, weights, out, width, weights.shape[1], add)

    def choice_slots(self, slots: Tensor, choices: Tensor | None, matrices: int, out: Tensor) -> None:
        top_k = out.shape[1]
        self._launch("experts.choice_slots", slots, top_k, slots, choices, out, top_k, matrices)

    def lora_shrink(self, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
        if self._groups_adapters and x.shape[0] > UNGROUPED_ROWS:
            return grouped_lora.shrink(self.runtime, x, stack, slots, scale, out)
        arguments = (x, stack.a, slots, stack.ranks, stack.slots, stack.max_rank, out, stack.inputs // PACK)
        self._launch("lora.lora_shrink", x, stack.max_rank * WARP, *arguments, float(scale))

    def lora_lookup(self, batch: Batch, stack: AdapterStack, out: Tensor) -> None:
        arguments = (stack.a, batch.adapter_slots, stack.ranks, stack.slots, stack.max_rank, out, stack.inputs)
        self._launch("lora.lora_lookup", out, stack.max_rank, batch.tokens, batch.sampled, *arguments)

    def lora_expand(self, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
        if self._groups_adapters and x.shape[0] > UNGROUPED_ROWS:
            return grouped_lora.expand(self.runtime, x, stack, slots, offset, add, out)
        arguments = (x, stack.b, slots, stack.ranks, stack.slots, stack.max_rank, out, stack.outputs, offset)
        threads = -(-stack.outputs // EXPAND_OUTPUTS_PER_THREAD)
        self._launch("lora.lora_expand", x, threads, *arguments, out.shape[1], add, out.dtype == torch.float32)

    def log_softmax(self, logits: Tensor) -> None:
        vocab = logits.shape[1]
        self._launch_block_per_row("sample.log_softmax", logits, vocab // 16, logits, vocab)

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        vocab = logits.shape[1]
        self._launch_block_per_row("sample.sample", logits, vocab // 16, logits, settings, out, vocab)

    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv("gather", kv, blocks, chunk)

    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv("scatter", kv, blocks, chunk)

    def gather_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        self._copy_pages("gather", states, blocks, pages)

    def scatter_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        self._copy_pages("scatter", states, blocks, pages)

    def _copy_kv(self, direction: Direction, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        layout, pack = kv.layout, PACK_BYTES // kv.data.itemsize
        sizes = (kv.data.stride(1) // pack, kv.data.stride(2) // pack, layout.block_size, layout.width // pack)
        self._copy(direction, f"kv.{direction}_kv", (len(blocks), 2 * layout.layers), kv.data, blocks, chunk, *sizes)

    def _copy_pages(self, direction: Direction, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        data, page_floats = states
        grid = (len(blocks), -(-page_floats // (PAGE_FLOATS_PER_THREAD * THREADS)))
        self._copy(direction, f"pages.{direction}_pages", grid, data, blocks, pages, data.stride(0), page_floats)

    def _copy(
        self,
        direction: Direction,
        kernel: str,
        grid: Grid,
        pool: Tensor,
        blocks: Sequence[int],
        chunk: Tensor,
        *sizes: int,
    ) -> None:
        """The chunk is staged on the device, so that the slow transfer uses a copy engine and delays no kernel."""
        staged, table = self._chunk_pool.get(chunk.nbytes), self._staging(4 * len(blocks))
        with self.runtime.on_copy_stream(direction):
            try:
                if direction == "scatter":
                    staged.view(chunk.dtype, *chunk.shape).copy_(chunk, non_blocking=True)
                # The kernel reads the block table from pinned host memory, which is quicker than copying it first.
                table.memory.numpy().view(np.int32)[: len(blocks)] = blocks
                self.runtime.launch(kernel, self.dtype, grid, THREADS, (pool, staged.memory, table.memory, *sizes))
                if direction == "gather":
                    chunk.copy_(staged.view(chunk.dtype, *chunk.shape), non_blocking=True)
            finally:
                done = self.runtime.fence(spin=True)
                self._chunk_pool.put(staged, done)
                self.host_pool.put(table, done)
        done.synchronize()

    def _multiply(self, x: Tensor, matrix: Matrix | MatrixStack, grouping: Grouping, out: Tensor) -> None:
        if matrix.input_order is not None:
            ordered = self._workspace.take(x.dtype, len(out), matrix.inputs)
            self._gather_columns(x, matrix.input_order, grouping, ordered)
            x = ordered
        if isinstance(matrix.format, Packed):
            quantized.product(self.runtime, x, matrix, grouping, out)
        elif self.exact or len(x) <= FEW_ROWS or matrix.bias is not None or isinstance(matrix, MatrixStack):
            matmul.matmul(self.runtime, x, matrix, grouping, out)
        elif out.dtype == x.dtype:
            torch.mm(x, matrix.data.T, out=out)
        else:
            torch.mm(x, matrix.data.T, out_dtype=out.dtype, out=out)

    def _gather_columns(self, x: Tensor, columns: Tensor, grouping: Grouping, out: Tensor) -> None:
        sizes = (x.shape[1], out.shape[1], out.stride(0))
        lists = (grouping.choices, grouping.matrices, len(out) // len(x))
        self._launch("rows.gather_columns", out, out.shape[1], x, columns, out, *sizes, *lists)

    def _rotate(
        self, batch: Batch, qkv: Tensor, rope: Tensor, head_size: int, kv_heads: int, planes: Tensor | None
    ) -> None:
        all_heads, half = qkv.shape[1] // head_size, head_size // 2 // PACK
        keys, values, slot_stride = (None, None, 0) if planes is None else (planes[0], planes[1], planes.stride(1))
        tensors = (qkv, rope, batch.positions, batch.kv_slots, keys, values)
        sizes = (all_heads - 2 * kv_heads, kv_heads, half, rope.shape[1] // 2 // PACK, slot_stride // PACK)
        self._launch("kv.rope_write_kv", qkv, all_heads * half, *tensors, *sizes)

    def _launch(self, kernel: str, rows: Tensor, columns: int, *arguments: Argument, macros: Macros = ()) -> None:
        """Launch a thread for each of `columns` in each of the rows."""
        if rows.shape[0]:
            threads = min(whole_warps(columns), THREADS)
            grid = rows.shape[0], -(-columns // threads)
            self.runtime.launch(kernel, self.dtype, grid, threads, arguments, macros)

    def _launch_block_per_row(self, kernel: str, rows: Tensor, threads: int, *arguments: Argument) -> None:
        """The block's size sets the order of sums, so it must not depend on the number of rows."""
        if rows.shape[0]:
            threads = min(max(whole_warps(threads), 2 * WARP), MAX_THREADS)
            self.runtime.launch(kernel, self.dtype, (rows.shape[0], 1), threads, arguments)

    def _launch_over_logits(self, kernel: str, logits: Tensor, factor: float) -> None:
        grid = (-(-logits.numel() // (4 * THREADS)), 1)
        self.runtime.launch(kernel, self.dtype, grid, THREADS, (logits, logits.numel(), float(factor)))

    def _staging(self, nbytes: int) -> Allocation:
        return self.host_pool.get(max(1 << nbytes.bit_length(), SMALLEST_STAGING_BYTES))


def _run_to_end(runtime: Runtime, load: Callable[..., None], *arguments: object) -> None:
    """Torch only queues a load's last kernel, on a stream that the steps don't wait for."""
    load(*arguments)
    runtime.fence().synchronize()


def _check_rope(rope: Tensor, head_size: int) -> None:
    if head_size % (2 * PACK):
        raise UnsupportedError(f"head size {head_size} is not a multiple of 16: {USE_REFERENCE}")
    if rope.shape[1] % (2 * PACK):
        raise UnsupportedError(f"RoPE covers {rope.shape[1]} elements, no multiple of 16: {USE_REFERENCE}")


def _check_experts(count: int) -> None:
    if count > MAX_EXPERTS:
        raise UnsupportedError(f"{count} experts are more than the {MAX_EXPERTS} that the kernels take")


def _columns(out: Tensor, first: int, count: int) -> Tensor:
    return out.narrow(1, first, count) if first or count != out.shape[1] else out
