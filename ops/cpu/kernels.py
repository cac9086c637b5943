"""The ops on the CPU. Each checks its tensors' shapes, and fills its struct in `src/abi.h` by field name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.cpu.abi import Field, encode_op
from asyncllm.ops.cpu.library import Counts, NativeKernels, OpArray
from asyncllm.ops.cpu.matrix_fields import matrix_fields
from asyncllm.ops.cpu.recording import Recorder
from asyncllm.ops.formats.encoding import BLOCK
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.repack import plan_repacking
from asyncllm.ops.formats.stored import QuantizedRows
from asyncllm.ops.kernels import SAMPLE_SETTINGS, SILU, Activation, Kernels
from asyncllm.ops.operands import AdapterStack, KVCache, Matrix
from asyncllm.ops.pool import DevicePool
from asyncllm.ops.program import Scratch


class CpuKernels(Kernels):
    """`row_count` is written into every op: "all" or "logit", for the count of rows that a replay runs it over."""

    def __init__(
        self, dtype: torch.dtype, kernels: NativeKernels, pool: DevicePool, recorder: Recorder, row_count: str
    ) -> None:
        self.dtype, self.kernels, self.pool = dtype, kernels, pool
        self._recorder, self._row_count = recorder, row_count
        self._last_sample: tuple[Tensor, Tensor, Tensor, OpArray] | None = None

    def over_logit_rows(self) -> "CpuKernels":
        return CpuKernels(self.dtype, self.kernels, self.pool, self._recorder, row_count="logit")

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
        _check_first_column(first_column)
        rows, width = len(x), max(out.shape[1], first_column + matrix.outputs)
        row_bytes = matrix.format.quantized_input_bytes(matrix.inputs)
        with self._scratch() as scratch:
            self._call(
                "linear",
                rows,
                x=_checked(x, rows, matrix.inputs),
                matrix=matrix_fields(matrix),
                bias=None if matrix.bias is None else _checked(matrix.bias, matrix.outputs),
                out=_checked(out, rows, width),
                out_width=width,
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

    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        (rows, width), (heads, head_size) = qkv.shape, weight.shape
        _checked(qkv, rows, max(width, heads * head_size))
        self._call("head_norm", rows, qkv=qkv, width=width, weight=weight, heads=heads, head_size=head_size, eps=eps)

    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        rows, width = len(batch.positions), (_query_heads(qkv, kv) + 2 * kv.layout.kv_heads) * kv.layout.head_size
        rotated = min(rope.shape[1], kv.layout.head_size)
        self._call(
            "rope_write_kv",
            rows,
            positions=batch.positions,
            slots=batch.kv_slots,
            qkv=_checked(qkv, rows, width),
            width=width,
            rope=_checked(rope, len(rope), rotated),
            rotated=rotated,
            **_cache_layer(kv, layer),
        )

    def attention(
        self, batch: Batch, qkv: Tensor, kv: KVCache, layer: int, scale: float, window: int, out: Tensor, cap: float = 0
    ) -> None:
        rows, heads, head_size = len(batch.positions), _query_heads(qkv, kv), kv.layout.head_size
        floats = self.kernels.attention_scratch(rows * heads, kv.blocks * kv.layout.block_size, head_size)
        with self._scratch() as scratch:
            self._call(
                "attention",
                rows,
                len(batch.table_starts),
                positions=batch.positions,
                row_starts=batch.row_starts,
                table_starts=batch.table_starts,
                block_tables=batch.block_tables,
                qkv=_checked(qkv, rows, qkv.shape[1]),
                query_heads=heads,
                **_cache_layer(kv, layer),
                scale=scale,
                cap=cap,
                window=window,
                out=_checked(out, rows, heads * head_size),
                scratch=scratch.take(1, floats),
                scratch_floats=floats,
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

    def _copy_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor, to_chunk: bool) -> None:
        if outside := [block for block in blocks if block >= kv.blocks or (to_chunk and block < 0)]:
            raise IndexError(f"block {outside[0]} is outside a pool of {kv.blocks}")
        _checked(chunk, *kv.layout.chunk_shape(len(blocks) * kv.layout.block_size), dtype=self.dtype)
        table = torch.tensor(blocks, dtype=torch.int32)
        array = self._alone("copy_kv", cache=_cache(kv), blocks=table, chunk=chunk, to_chunk=to_chunk)
        self.kernels.run_beside(array, Counts(len(blocks)))

    def _scratch(self) -> Scratch:
        tape = self._recorder.tape
        return Scratch(tape.reservation if tape else self.pool, torch.float32, 0)

    def _call(self, kind: str, rows: int, sequences: int = 0, /, **fields: Field) -> None:
        """Add the op to the recording that this thread is making, or else run it now."""
        if tape := self._recorder.tape:
            tape.add(encode_op(kind, self.dtype, self._row_count, fields), rows)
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


def _check_first_column(column: int) -> None:
    if column < 0:
        raise ValueError(f"a window of columns can't start at {column}")


def _tokens(batch: Batch) -> dict[str, Field]:
    return {"tokens": batch.tokens, "sampled": batch.sampled}


def _adapters(stack: AdapterStack, weights: Tensor) -> Field:
    slots, size = weights.shape
    return {"weights": weights, "ranks": stack.ranks, "slots": slots, "slot_elements": size, "max_rank": stack.max_rank}


def _cache(kv: KVCache) -> Field:
    layers, heads, head_size, block_size, _ = kv.layout
    return {"data": kv.data, "layers": layers, "heads": heads, "head_size": head_size, "block_size": block_size}


def _cache_layer(kv: KVCache, layer: int) -> dict[str, Field]:
    if not 0 <= layer < kv.layout.layers:
        raise IndexError(f"layer {layer} is outside a cache of {kv.layout.layers}")
    return {"cache": _cache(kv), "layer": layer}


def _query_heads(qkv: Tensor, kv: KVCache) -> int:
    groups, rest = divmod(qkv.shape[1], kv.layout.kv_heads * kv.layout.head_size)
    if rest or groups < 3:
        raise ValueError(f"{qkv.shape[1]} columns are not whole query, key and value heads of {kv.layout}")
    return (groups - 2) * kv.layout.kv_heads
