"""Launches the kernels that carry a state along each sequence. They leave the outputs of padding rows as they were."""

from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.cuda.runtime import USE_REFERENCE, Argument, Macros, Runtime, whole_packs
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.base import PANEL
from asyncllm.ops.kernels import MAX_KEY_SIZE, MAX_TAPS
from asyncllm.ops.operands import Convolution, DeltaRule, StatePool

CONV_TILE_ROWS, CONV_THREADS = 8, 128  # kTileRows and kThreads in short_conv.cu
DELTA_THREADS = 64  # kThreads in gated_delta.cu


def convolution_macros(taps: int, is_gated: bool) -> Macros:
    if taps > MAX_TAPS:
        raise UnsupportedError(f"a convolution may have up to {MAX_TAPS} taps, not {taps}: {USE_REFERENCE}")
    return f"TAPS={taps}", f"GATED={int(is_gated)}"


def delta_macros(key_size: int) -> Macros:
    if key_size > MAX_KEY_SIZE:
        raise UnsupportedError(
            f"a DeltaNet key may have up to {MAX_KEY_SIZE} elements, not {key_size}: {USE_REFERENCE}"
        )
    whole_packs(key_size, "a DeltaNet key size")
    return (f"KEY_SIZE={key_size}",)


def short_conv(
    runtime: Runtime, batch: Batch, x: Tensor, convolution: Convolution, states: StatePool, offset: int, out: Tensor
) -> None:
    weights, bias, is_gated = convolution
    macros, packs = convolution_macros(len(weights), is_gated), whole_packs(weights.shape[1], "a convolution's width")
    rows, sequences = len(x), len(batch.table_starts)
    arguments = (*_state_arguments(batch, states, offset), x, weights, bias, out, x.stride(0), packs, sequences)

    def launch(tiles: int, later: bool) -> None:
        grid = (tiles, -(-packs // CONV_THREADS))
        runtime.launch("short_conv.short_conv", x.dtype, grid, CONV_THREADS, (*arguments, later), macros)

    launch(sequences, later=False)
    if batch.longest_span > CONV_TILE_ROWS:
        launch(-(-rows // CONV_TILE_ROWS), later=True)


def gated_delta(
    runtime: Runtime,
    batch: Batch,
    qkv: Tensor,
    gates: Tensor,
    rule: DeltaRule,
    states: StatePool,
    offset: int,
    out: Tensor,
) -> None:
    heads, macros = len(rule.rates), delta_macros(rule.key_size)
    whole_packs(rule.value_size, "a DeltaNet value size")
    tensors = (qkv, gates[:, -2 * heads :], rule.rates, rule.time_bias, out)
    sizes = (gates.stride(0), rule.key_heads, heads, rule.value_size)
    grid = (heads * -(-rule.value_size // PANEL), len(batch.table_starts))
    arguments = (*_state_arguments(batch, states, offset), *tensors, *sizes)
    runtime.launch("gated_delta.gated_delta", qkv.dtype, grid, DELTA_THREADS, arguments, macros)


def _state_arguments(batch: Batch, states: StatePool, offset: int) -> tuple[Argument, ...]:
    """The fields of `States` in states.cuh, and then what the step does with each sequence's state."""
    assert batch.states is not None
    page, place = divmod(offset, states.page_floats)
    pool = (states.data, batch.block_tables[page:], states.data.stride(0), states.page_floats, place)
    return (*pool, batch.row_starts, *batch.states)
