"""Checks a back end's kernels against `reference`, on its own device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.trials import LATENT_HEAD_SIZE, OP_NAMES, QUANTIZED_OP_NAMES, Trials, TrialShape

# Each batch lists its sequences' first positions and rows. Kernels take one path for a few rows, and another for many.
BATCHES = ([(290, 1), (0, 2)], [(240, 40), (5, 1), (0, 30)])
BEYOND_LLAMA_BATCHES = ([(290, 1), (0, 2)], [(0, 250), (5, 1), (0, 30)])
# Quantized products have more paths. This width ends within a group, and gives a GPU's warps two blocks each.
QUANTIZED_ROWS, QUANTIZED_WIDTH, QUANTIZED_OUTPUTS = (3, 13, 27, 70), 2376, 40
# A stack's product also has a path for a single row.
STACK_ROWS = (1, *QUANTIZED_ROWS)
# How far a product may be off if it rounds its activations to 8 bits.
ROUNDED_INPUT_TOLERANCE = 0.02
# An element of 8-bit KV that is halfway between two codes may get either. That changes its head by at most this much.
CODE_STEPS = {torch.int8: 1 / 127, torch.float8_e4m3fn: 32 / 448}

Fault = tuple[str, str]  # an op's name, and what is wrong with it


class Check(NamedTuple):
    """An op, and the shape in which to try it. The batches are added later."""

    name: str
    shape: TrialShape


def small_shape(ops: Ops) -> TrialShape:
    return TrialShape(KVLayout(1, 1, 64, 16, ops.dtype), heads=1, width=512, outputs=304, spans=())


def failing_ops(
    ops: Ops, layout: KVLayout, heads: int, beyond_llama: bool = False, names: Sequence[str] = ()
) -> Iterator[Fault]:
    """Yields each failing op with its fault. An op that the caller then replaces can't fail the later ones."""
    error_of = partial(worst_error, ops, layout=layout, heads=heads, beyond_llama=beyond_llama)
    for name in names or OP_NAMES:
        yield from _faults([name], error_of, tolerance(ops) + _kv_tolerance(ops, name, layout))


def failing_checks(ops: Ops, checks: Sequence[Check]) -> Iterator[Fault]:
    for name, shape in checks:
        batches: Sequence[Sequence[tuple[int, int]]] = BATCHES
        if name == "grouped_linear":
            shape = shape._replace(width=QUANTIZED_WIDTH, outputs=QUANTIZED_OUTPUTS)
            batches = [[(0, rows)] for rows in STACK_ROWS]
        shapes = [shape._replace(spans=spans) for spans in batches]
        limit = tolerance(ops, shape.encoding) + _kv_tolerance(ops, name, shape.layout)
        yield from _faults([name], partial(_worst_error, ops, shapes=shapes), limit)


def failing_quantized_ops(ops: Ops, encoding: Encoding, names: Sequence[str] = QUANTIZED_OP_NAMES) -> Iterator[Fault]:
    """The same for the ops that read weights in this encoding."""
    shape = small_shape(ops)._replace(width=QUANTIZED_WIDTH, outputs=QUANTIZED_OUTPUTS, encoding=encoding)
    shapes = [shape._replace(spans=[(0, rows)]) for rows in QUANTIZED_ROWS]
    shapes.append(shapes[0]._replace(beyond_llama=True))
    return _faults(names, partial(_worst_error, ops, shapes=shapes), tolerance(ops, encoding))


def tolerance(ops: Ops, encoding: Encoding | None = None) -> float:
    """The largest relative error that passes: that of a few roundings to 16 bits."""
    rounds_inputs = bool(encoding and ops.describe_input_rounding(encoding))
    return 2 * max(torch.finfo(ops.dtype).eps, torch.finfo(torch.float16).eps) + ROUNDED_INPUT_TOLERANCE * rounds_inputs


def worst_error(ops: Ops, name: str, layout: KVLayout, heads: int, beyond_llama: bool = False) -> float:
    """The largest relative error of any row, or NaN."""
    if name == "latent_attention":
        layout = layout._replace(kv_heads=1, head_size=LATENT_HEAD_SIZE)
    plain = small_shape(ops)._replace(layout=layout._replace(layers=2), heads=heads)
    beyond = plain._replace(beyond_llama=True, cap=True, sinks=True, in_turn=True)
    beyond = beyond._replace(recurrent=plain.recurrent._replace(taps=3, is_gated=True))
    shapes = [plain._replace(spans=spans) for spans in BATCHES]
    shapes += [beyond._replace(spans=spans) for spans in BEYOND_LLAMA_BATCHES if beyond_llama]
    return _worst_error(ops, name, shapes)


def _kv_tolerance(ops: Ops, name: str, layout: KVLayout) -> float:
    """What 8-bit KV adds to an op's tolerance."""
    if name == "rope_write_kv":
        return CODE_STEPS.get(layout.dtype, 0)
    rounds_inputs = name == "attention" and bool(ops.describe_attention_rounding(layout.dtype))
    return ROUNDED_INPUT_TOLERANCE * rounds_inputs


def _faults(names: Sequence[str], error_of: Callable[[str], float], limit: float) -> Iterator[Fault]:
    for name in names:
        try:
            error = error_of(name)
        except (torch.OutOfMemoryError, UnsupportedError):  # neither says that the kernel is wrong
            raise
        except Exception as crash:  # a compiler or a driver can raise anything
            yield name, f"{type(crash).__name__}: {str(crash).strip().rpartition(chr(10))[2]}"
            continue
        if not error <= limit:
            yield name, f"relative error {error:.1e}"


def _worst_error(ops: Ops, name: str, shapes: Sequence[TrialShape]) -> float:
    reference = ReferenceOps(ops.dtype, ops.device)
    errors = []
    for shape in shapes:
        for got, wanted in zip(_results(ops, shape, name), _results(reference, shape, name), strict=True):
            if not wanted.is_floating_point():
                errors.append((got != wanted).any().cpu().double())
                continue
            got, wanted = got.cpu().double(), wanted.cpu().double()
            errors.append(((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
    return float(torch.stack(errors).max())


def _results(ops: Ops, shape: TrialShape, name: str) -> Sequence[Tensor]:
    with closing(Trials(ops, shape)) as trials:
        trial = getattr(trials, name)()
        if ops.device.type == "cuda":  # the matmul prefetches its weights, so they must be written by now
            torch.cuda.synchronize(ops.device)
        trial.run()
        return list(trial.results())
