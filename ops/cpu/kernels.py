"""The ops on the CPU. Each checks its tensors' shapes, and fills its struct in `src/abi.h` by field name."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.cpu.abi import Field, encode_op
from asyncllm.ops.cpu.library import Counts, NativeKernels, OpArray
from asyncllm.ops.cpu.matrix_fields import matrix_fields
from asyncllm.ops.cpu.recording import Call, Recorder
from asyncllm.ops.formats.base import PANEL
from asyncllm.ops.formats.encoding import BLOCK
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.repack import plan_repacking
from asyncllm.ops.formats.scaled_kv import SCALED_KV_FORMATS
from asyncllm.ops.formats.stored import QuantizedRows
from asyncllm.ops.kernels import (
    MAX_EXPERTS,
    MAX_KEY_SIZE,
    MAX_TAPS,
    SAMPLE_SETTINGS,
    SILU,
    Activation,
    GateFunction,
    Kernels,
)
from asyncllm.ops.operands import AdapterStack, Convolution, DeltaRule, KVCache, Matrix, MatrixStack, Router, StatePool
from asyncllm.ops.pool import DevicePool
from asyncllm.ops.program import Scratch

# The most that one thread takes of a grouped product at a time, which bounds its scratch memory.
TILE_ROWS, TILE_OUTPUTS = 128, 4096


Page = npt.NDArray[np.float32]


class CpuKernels(Kernels):
    """A replay runs each op over `row_factor` times the step's count of "all" rows, "logit" rows or "head" rows."""

    def __init__(
        self,
        dtype: torch.dtype,
        kernels: NativeKernels,
        pool: DevicePool,
        recorder: Recorder,
        row_count: str,
        row_factor: int = 1,
    ) -> None:
        self.dtype, self.kernels, self.pool = dtype, kernels, pool
        self._recorder, self._row_count, self._row_factor = recorder, row_count, row_factor
        self._last_sample: tuple[Tensor, Tensor, Tensor, OpArray] | None = None

    def over_logit_rows(self) -> "CpuKernels":
        return CpuKernels(self.dtype, self.kernels, self.pool, self._recorder, "logit", self._row_factor)

    def over_head_rows(self) -> "CpuKernels":
        return CpuKernels(self.dtype, self.kernels, self.pool, self._recorder, "head", self._row_factor)

    def over_choices(self, count: int) -> "CpuKernels":
        row_factor = self._row_factor * count
        return CpuKernels(self.dtype, self.kernels, self.pool, self._recorder, self._row_count, row_factor)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if tape := self._recorder.tape:
            tape.calls.append(Call(len(tape.ops), function, tensors, self._row_count, self._row_factor))
        else:
            function(*tensors)

    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        _check_rows_fit(matrix, first_row, len(rows))
        if isinstance(matrix.format, Packed):
            raise ValueError("a quantized matrix takes no float weights")
        source = _checked(rows.contiguous(), len(rows), matrix.inputs, dtype=self.dtype)
        self._call("pack", len(rows), source=source, first_row=first_row, matrix=matrix_fields(matrix))

    def fill_quantized(self, matrix: Matrix, first_row: int, rows: QuantizedRows) -> None:
        layout, (count, row_bytes) = rows.layout, rows.data.shape
        _check_rows_fit(matrix, first_row, count)
        if matrix.format != Packed(layout.encoding) or -(-row_bytes // layout.nbytes) != -(-matrix.inputs // BLOCK):
            raise ValueError(f"rows of {row_bytes} bytes of {layout.name} don't fit this matrix")
        inverted, moves = plan_repacking(layout)
        self._call(
            "repack",
            count,
            source=_checked(rows.data.contiguous(), count, row_bytes, dtype=torch.uint8),
            row_bytes=row_bytes,
            block_bytes=layout.nbytes,
            first_row=first_row,
            inverted=inverted,
            moves=moves,
            move_count=len(moves),
            matrix=matrix_fields(matrix),
        )

    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        rows = len(batch.tokens)
        _checked(out, rows, table.inputs)
        self._call("embed", rows, **_tokens(batch), table=matrix_fields(table), scale=scale, out=out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, first_column: int = 0) -> None:
        rows, row_bytes = len(x), matrix.format.quantized_input_bytes(matrix.inputs)
        with self._scratch() as scratch:
            self._call(
                "linear",
                rows,
                x=_checked(x, rows, matrix.inputs),
                matrix=matrix_fields(matrix),
                bias=None if matrix.bias is None else _checked(matrix.bias, matrix.outputs),
                out=out,
                out_width=_width_with_room(out, rows, first_column, matrix.outputs),
                first_column=first_column,
                quantized_x=scratch.take(rows, -(-row_bytes // 4)) if row_bytes else None,
                row_scales=scratch.take(rows, 1) if row_bytes else None,
            )

    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        rows, width = residual.shape
        for tensor in (residual, out) if x is None else (x, residual, out):
            _checked(tensor, rows, width)
        for vector in (weight,) if bias is None else (weight, bias):
            _checked(vector, width)
        self._call("add_norm", rows, x=x, residual=residual, weight=weight, bias=bias, width=width, eps=eps, out=out)

    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float, first_column: int = 0) -> None:
        rows, (heads, size) = len(qkv), weight.shape
        window = {"width": _width_with_room(qkv, rows, first_column, heads * size), "first_column": first_column}
        self._call("head_norm", rows, qkv=qkv, **window, weight=weight, heads=heads, head_size=size, eps=eps)

    def add_scale(self, x: Tensor | None, out: Tensor, scale: float) -> None:
        rows, width = out.shape
        self._call("add_scale", rows, x=x if x is None else _checked(x, rows, width), width=width, scale=scale, out=out)

    def gather_columns(self, x: Tensor, columns: Tensor, out: Tensor, first_column: int = 0) -> None:
        (rows, width), count = x.shape, len(columns)
        if not 0 <= columns.min() <= columns.max() < width:
            raise IndexError(f"a column is outside a width of {width}")
        window = {"out_width": _width_with_room(out, rows, first_column, count), "first_column": first_column}
        self._call("gather_columns", rows, x=x, width=width, columns=columns, count=count, out=out, **window)

    def scale_by_position(self, batch: Batch, x: Tensor, scales: Tensor, columns: int) -> None:
        rows = len(batch.positions)
        window = {"width": _width_with_room(x, rows, 0, columns), "columns": columns}
        self._call("scale_by_position", rows, positions=batch.positions, x=x, **window, scales=scales)

    def gate(self, x: Tensor, gates: Tensor, function: GateFunction, columns: range | None = None) -> None:
        rows, columns = len(gates), range(gates.shape[1]) if columns is None else columns
        if not columns or columns.step != 1:
            raise ValueError(f"gates must be in consecutive columns, not in {columns}")
        width = x.shape[1] // len(columns) * len(columns)
        self._call(
            "gate",
            rows,
            x=_checked(x, rows, width),
            width=width,
            gates=gates,
            gates_width=_width_with_room(gates, rows, columns.start, len(columns)),
            first_column=columns.start,
            gate_count=len(columns),
            function=function,
        )

    def rotate(self, batch: Batch, x: Tensor, rope: Tensor, head_size: int) -> None:
        rows, width = len(batch.positions), x.shape[1] // head_size * head_size
        heads: dict[str, Field] = {"x": _checked(x, rows, width), "width": width, "head_size": head_size}
        self._call("rotate", rows, positions=batch.positions, **heads, **_rope(rope, head_size))

    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        rows, group = len(batch.positions), kv.layout.kv_heads * kv.layout.head_size
        width = max(qkv.shape[1] // group, 2) * group
        self._call(
            "rope_write_kv",
            rows,
            positions=batch.positions,
            slots=batch.kv_slots,
            qkv=_checked(qkv, rows, width),
            width=width,
            **_rope(rope, kv.layout.head_size),
            **_cache_layer(kv, layer),
        )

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
        heads = max(out.shape[1] // (kv.layout.kv_heads * kv.layout.head_size), 1) * kv.layout.kv_heads
        sinks = sinks if sinks is None else _checked(sinks, heads)
        self._attend(batch, qkv, heads, kv, layer, out, latent=0, scale=scale, cap=cap, window=window, sinks=sinks)

    def latent_attention(
        self, batch: Batch, queries: Tensor, kv: KVCache, layer: int, scale: float, out: Tensor
    ) -> None:
        heads = max(queries.shape[1] // (2 * kv.layout.head_size), 1)
        latent = out.shape[1] // heads
        if kv.layout.kv_heads != 1 or not 0 < latent <= 2 * kv.layout.head_size:
            raise ValueError(f"{kv.layout} holds no latent of {latent} elements")
        self._attend(batch, queries, heads, kv, layer, out, latent, scale=scale, cap=0, window=0, sinks=None)

    def _attend(
        self, batch: Batch, qkv: Tensor, heads: int, kv: KVCache, layer: int, out: Tensor, latent: int, **scores: Field
    ) -> None:
        rows, key_size = len(batch.positions), (2 if latent else 1) * kv.layout.head_size
        floats = self.kernels.attention_scratch(rows * heads, kv.blocks * kv.layout.block_size, key_size)
        with self._scratch() as scratch:
            self._call(
                "attention",
                rows,
                len(batch.table_starts),
                positions=batch.positions,
                row_starts=batch.row_starts,
                table_starts=batch.table_starts,
                block_tables=batch.block_tables,
                lengths=None if batch.lengths is None else _checked(batch.lengths, rows, dtype=torch.int32),
                qkv=qkv,
                width=_width_with_room(qkv, rows, 0, heads * key_size),
                query_heads=heads,
                **_cache_layer(kv, layer),
                **scores,
                latent=latent,
                out=_checked(out, rows, heads * (latent or key_size)),
                scratch=scratch.take(1, floats),
                scratch_floats=floats,
            )

    def short_conv(
        self, batch: Batch, x: Tensor, convolution: Convolution, states: StatePool, offset: int, out: Tensor
    ) -> None:
        weights, bias, is_gated = convolution
        rows, (taps, channels) = len(batch.positions), weights.shape
        if not 0 < taps <= MAX_TAPS:
            raise ValueError(f"a convolution has 1 to {MAX_TAPS} taps, not {taps}")
        self._call(
            "short_conv",
            rows,
            len(batch.table_starts),
            x=x,
            width=_width_with_room(x, rows, 0, (3 if is_gated else 1) * channels),
            weights=weights,
            bias=bias if bias is None else _checked(bias, channels),
            taps=taps,
            channels=channels,
            gated=is_gated,
            states=_states(batch, states, offset, Convolution.state_floats(taps, channels)),
            out=_checked(out, rows, channels),
        )

    def gated_delta(
        self, batch: Batch, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: StatePool, offset: int, out: Tensor
    ) -> None:
        key_heads, key_size, value_size, rates, time_bias = rule
        rows, heads = len(batch.positions), len(rates)
        if not 0 < key_size <= MAX_KEY_SIZE:
            raise ValueError(f"a delta rule's keys have 1 to {MAX_KEY_SIZE} elements, not {key_size}")
        if key_heads <= 0 or heads % key_heads:
            raise ValueError(f"{heads} value heads can't share {key_heads} key heads")
        with self._scratch() as scratch:
            self._call(
                "gated_delta",
                rows,
                len(batch.table_starts),
                qkv=_checked(qkv, rows, 2 * key_heads * key_size + heads * value_size),
                gates=gates,
                gates_width=_width_with_room(gates, rows, 0, 2 * heads),
                key_heads=key_heads,
                value_heads=heads,
                key_size=key_size,
                value_size=value_size,
                rates=_checked(rates, heads),
                time_bias=_checked(time_bias, heads),
                states=_states(batch, states, offset, DeltaRule.state_floats(heads, key_size, value_size)),
                scratch=scratch.take(rows, 2 * heads),
                out=_checked(out, rows, heads * value_size),
            )

    def activate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        rows, width = out.shape
        gated = x.shape[1] != width
        _checked(x, rows, (1 + gated) * width)
        self._call("activate", rows, x=x, width=width, gated=gated, **activation._asdict(), out=out)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, vocab = logits.shape
        self._call("soft_cap", rows, logits=logits, vocab=vocab, cap=cap)

    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        rows, width = len(batch.logit_rows), x.shape[1]
        _checked(x, len(batch.tokens), width)
        _checked(out, rows, width)
        self.over_logit_rows()._call("gather_rows", rows, indices=batch.logit_rows, x=x, width=width, out=out)

    def route(self, logits: Tensor, router: Router, choices: Tensor, weights: Tensor) -> None:
        rows, experts = logits.shape
        size, rest = divmod(experts, router.groups)
        has_bad_groups = rest or router.top_groups > router.groups or (router.top_groups < router.groups and size < 2)
        if experts > MAX_EXPERTS or has_bad_groups or router.top_k > router.top_groups * size:
            raise ValueError(f"{router} can't choose among {experts} experts")
        for vector in (router.expert_scales, router.choice_bias):
            if vector is not None:
                _checked(vector, experts)
        _checked(choices, rows, router.top_k, dtype=torch.int32)
        _checked(weights, rows, router.top_k)
        self._call("route", rows, logits=logits, experts=experts, **router._asdict(), choices=choices, weights=weights)

    def grouped_linear(
        self, x: Tensor, stack: MatrixStack, choices: Tensor | None, out: Tensor, first_column: int = 0
    ) -> None:
        if len(stack) > MAX_EXPERTS:
            raise ValueError(f"a stack may have {MAX_EXPERTS} matrices, not {len(stack)}")
        rows, top_k = (len(out) // len(stack), len(stack)) if choices is None else choices.shape
        choices_per_x = top_k if len(x) == rows else 1
        tile_rows, tile_outputs = min(rows, TILE_ROWS), min(-(-stack.outputs // PANEL) * PANEL, TILE_OUTPUTS)
        room, row_floats = self.kernels.threads * tile_rows, -(-stack.format.quantized_input_bytes(stack.inputs) // 4)
        # The whole stack's tensors are passed, so that the op keeps them all alive.
        whole = Matrix(stack.data, stack.outputs, stack.inputs, stack.format, input_order=stack.input_order)
        with self._scratch() as scratch:
            self._call(
                "grouped_linear",
                rows,
                x=_checked(x, rows * top_k // choices_per_x, stack.inputs),
                choices_per_x=choices_per_x,
                matrix=matrix_fields(whole),
                matrices=len(stack),
                matrix_bytes=stack.data[0].nbytes,
                bias=None if stack.bias is None else _checked(stack.bias, len(stack), stack.outputs),
                choices=choices,
                top_k=top_k,
                out=out,
                out_width=_width_with_room(out, rows * top_k, first_column, stack.outputs),
                first_column=first_column,
                sorted=scratch.take(rows, top_k, torch.int32),
                tile_rows=tile_rows,
                tile_outputs=tile_outputs,
                tile_x=scratch.take(room, stack.inputs),
                tile_out=scratch.take(room, tile_outputs),
                tile_row_scales=scratch.take(room, 1),
                tile_quantized_x=scratch.take(room, row_floats) if row_floats else None,
                quantized_row_bytes=4 * row_floats,
            )

    def add_choices(self, x: Tensor, weights: Tensor, add: bool, out: Tensor) -> None:
        (rows, top_k), width = weights.shape, x.shape[1]
        _checked(x, rows * top_k, width)
        _checked(out, rows, width)
        self._call("add_choices", rows, x=x, weights=weights, top_k=top_k, width=width, add=add, out=out)

    def choice_slots(self, slots: Tensor, choices: Tensor | None, matrices: int, out: Tensor) -> None:
        rows, top_k = (len(slots), matrices) if choices is None else choices.shape
        _checked(slots, rows, dtype=torch.int32)
        _checked(out, rows, top_k, dtype=torch.int32)
        self._call("choice_slots", rows, slots=slots, choices=choices, top_k=top_k, matrices=matrices, out=out)

    def lora_shrink(self, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
        rows, a = len(x), _adapters(stack, stack.a)
        _checked(x, rows, stack.inputs)
        _checked(slots, rows, dtype=torch.int32)
        _checked(out, rows, stack.max_rank)
        self._call("lora_shrink", rows, x=x, inputs=stack.inputs, a=a, slots=slots, scale=scale, out=out)

    def lora_lookup(self, batch: Batch, stack: AdapterStack, out: Tensor) -> None:
        rows, a = len(batch.tokens), _adapters(stack, stack.a)
        slots = _checked(batch.adapter_slots, rows, dtype=torch.int32)
        _checked(out, rows, stack.max_rank)
        self._call("lora_lookup", rows, **_tokens(batch), vocab=stack.inputs, a=a, slots=slots, out=out)

    def lora_expand(self, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
        _check_first_column(offset)
        rows, width = out.shape
        self._call(
            "lora_expand",
            rows,
            x=_checked(x, rows, stack.max_rank),
            outputs=stack.outputs,
            b=_adapters(stack, stack.b),
            slots=_checked(slots, rows, dtype=torch.int32),
            offset=offset,
            add=add,
            width=width,
            out=out,
        )

    def log_softmax(self, logits: Tensor) -> None:
        rows, vocab = logits.shape
        self._call("log_softmax", rows, logits=logits, vocab=vocab)

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        """The sampler passes the same tensors step after step. Their op is kept, as encoding it is slow."""
        rows, vocab = logits.shape
        last = self._last_sample
        if not (last and last[0] is logits and last[1] is settings and last[2] is out):
            _checked(settings, rows, SAMPLE_SETTINGS.itemsize // 4, dtype=torch.int32)
            _checked(out, rows, dtype=torch.int32)
            scratch = torch.empty(self.kernels.threads, vocab, dtype=torch.int32)
            array = self._alone("sample", logits=logits, vocab=vocab, settings=settings, out=out, scratch=scratch)
            self._last_sample = last = (logits, settings, out, array)
        self.kernels.run(last[3], Counts(rows))

    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv(kv, blocks, chunk, to_chunk=True)

    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        self._copy_kv(kv, blocks, chunk, to_chunk=False)

    def gather_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        for in_pool, page in _page_pairs(states, blocks, pages):
            page[:] = in_pool

    def scatter_pages(self, states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
        for in_pool, page in _page_pairs(states, blocks, pages):
            in_pool[:] = page

    def _copy_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor, to_chunk: bool) -> None:
        if outside := [block for block in blocks if block >= kv.blocks or (to_chunk and block < 0)]:
            raise IndexError(f"block {outside[0]} is outside a pool of {kv.blocks}")
        _checked(chunk, *kv.layout.chunk_shape(len(blocks) * kv.layout.block_size), dtype=kv.layout.dtype)
        table, row_bytes = torch.tensor(blocks, dtype=torch.int32), kv.layout.width * chunk.itemsize
        array = self._alone(
            "copy_kv", cache=_cache(kv), blocks=table, chunk=chunk, row_bytes=row_bytes, to_chunk=to_chunk
        )
        self.kernels.run_beside(array, Counts(len(blocks)))

    def _scratch(self) -> Scratch:
        tape = self._recorder.tape
        return Scratch(tape.reservation if tape else self.pool, torch.float32, 0)

    def _call(self, kind: str, rows: int, sequences: int = 0, /, **fields: Field) -> None:
        """Add the op to the recording that this thread is making, or else run it now."""
        if tape := self._recorder.tape:
            tape.add(encode_op(kind, self.dtype, self._row_count, fields, self._row_factor), rows, self._row_factor)
        else:
            self.kernels.run(self._alone(kind, **fields), Counts(rows, sequences))

    def _alone(self, kind: str, **fields: Field) -> OpArray:
        """An op that is run by itself, over all the rows that its caller counts."""
        return OpArray(encode_op(kind, self.dtype, "all", fields))


def _checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The kernels check nothing, so a tensor of another shape would let them read or write past its end."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"expected {dtype} of {list(shape)}, not {tensor.dtype} of {list(tensor.shape)}")
    return tensor


def _check_rows_fit(matrix: Matrix, first_row: int, rows: int) -> None:
    if not 0 <= first_row <= matrix.outputs - rows:
        raise ValueError(f"{rows} rows from row {first_row} don't fit a matrix of {matrix.outputs}")


def _width_with_room(tensor: Tensor, rows: int, first_column: int, columns: int) -> int:
    """The width of a tensor, which must have those rows and that window of columns."""
    _check_first_column(first_column)
    return _checked(tensor, rows, max(tensor.shape[1], first_column + columns)).shape[1]


def _check_first_column(column: int) -> None:
    if column < 0:
        raise ValueError(f"a window of columns can't start at {column}")


def _tokens(batch: Batch) -> dict[str, Field]:
    return {"tokens": batch.tokens, "sampled": batch.sampled}


def _rope(rope: Tensor, head_size: int) -> dict[str, Field]:
    rotated = min(rope.shape[1], head_size)
    return {"rope": _checked(rope, len(rope), rotated), "rotated": rotated}


def _adapters(stack: AdapterStack, weights: Tensor) -> Field:
    slots, size = weights.shape
    return {"weights": weights, "ranks": stack.ranks, "slots": slots, "slot_elements": size, "max_rank": stack.max_rank}


def _cache(kv: KVCache) -> Field:
    layers, heads, head_size, block_size, dtype = kv.layout
    shape = {"layers": layers, "heads": heads, "head_size": head_size, "block_size": block_size}
    return {
        "data": kv.data,
        "format": SCALED_KV_FORMATS.get(dtype, "plain"),
        **shape,
        "block_stride": kv.data.stride(0),
    }


def _states(batch: Batch, states: StatePool, offset: int, floats: int) -> Field:
    (data, page_floats), room = states, batch.state_blocks * states.page_floats
    if batch.states is None or not 0 <= offset <= room - floats:
        raise ValueError(f"{floats} floats from {offset} on don't fit the batch's states of {room}")
    pool = {"block_stride": _width_with_room(data, len(data), 0, page_floats), "page_floats": page_floats}
    tables = {"row_starts": batch.row_starts, "block_tables": batch.block_tables, **batch.states._asdict()}
    return {"data": data, **pool, "offset": offset, **tables}


def _page_pairs(states: StatePool, blocks: Sequence[int], pages: Tensor) -> Iterator[tuple[Page, Page]]:
    """Each block's page, and its row of `pages`. Unlike torch, numpy copies with no threads beside the model's."""
    if outside := [block for block in blocks if not 0 <= block < len(states.data)]:
        raise IndexError(f"block {outside[0]} is outside a pool of {len(states.data)}")
    pool, rows = states.data.numpy(), _checked(pages, len(blocks), states.page_floats).numpy()
    return zip((pool[block, : states.page_floats] for block in blocks), rows, strict=True)


def _cache_layer(kv: KVCache, layer: int) -> dict[str, Field]:
    if not 0 <= layer < kv.layout.layers:
        raise IndexError(f"layer {layer} is outside a cache of {kv.layout.layers}")
    return {"cache": _cache(kv), "layer": layer}
