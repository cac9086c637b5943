"""Checks a back end's kernels against `reference`, on its own device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.trials import OP_NAMES, QUANTIZED_OP_NAMES, Trials, TrialShape

# Each batch lists its sequences' first positions and rows. Kernels take one path for a few rows, and another for many.
BATCHES = ([(290, 1), (0, 2)], [(240, 40), (5, 1), (0, 30)])
BEYOND_LLAMA_BATCHES = ([(290, 1), (0, 2)], [(0, 250), (5, 1), (0, 30)])
# Quantized products have more paths. This width ends within a group, and gives a GPU's warps two blocks each.
QUANTIZED_ROWS, QUANTIZED_WIDTH, QUANTIZED_OUTPUTS = (3, 13, 27, 70), 2376, 40
# How far a product may be off if it rounds its activations to 8 bits.
ROUNDED_INPUT_TOLERANCE = 0.02

Fault = tuple[str, str]  # an op's name, and what is wrong with it


def failing_ops(ops: Ops, layout: KVLayout, heads: int, beyond_llama: bool = False) -> Iterator[Fault]:
    """Yields each failing op with its fault. An op that the caller then replaces can't fail the later ones."""
    return _faults(OP_NAMES, lambda name: worst_error(ops, name, layout, heads, beyond_llama), tolerance(ops))


def failing_quantized_ops(ops: Ops, encoding: Encoding) -> Iterator[Fault]:
    """The same for the ops that read weights in this encoding."""
    shape = TrialShape(KVLayout(1, 1, 64, 16, ops.dtype), 1, QUANTIZED_WIDTH, QUANTIZED_OUTPUTS, (), encoding=encoding)
    shapes = [shape._replace(spans=[(0, rows)]) for rows in QUANTIZED_ROWS]
    shapes.append(shapes[0]._replace(beyond_llama=True))
    limit = tolerance(ops) + ROUNDED_INPUT_TOLERANCE * bool(ops.describe_input_rounding(encoding))
    return _faults(QUANTIZED_OP_NAMES, lambda name: _worst_error(ops, name, shapes), limit)


def tolerance(ops: Ops) -> float:
    """The largest relative error that passes: that of a few roundings to 16 bits."""
    return 2 * max(torch.finfo(ops.dtype).eps, torch.finfo(torch.float16).eps)


def worst_error(ops: Ops, name: str, layout: KVLayout, heads: int, beyond_llama: bool = False) -> float:
    """The largest relative error of any row, or NaN."""
    plain = TrialShape(layout._replace(layers=2), heads, width=512, outputs=304, spans=())
    shapes = [plain._replace(spans=spans) for spans in BATCHES]
    shapes += [plain._replace(spans=spans, beyond_llama=True) for spans in BEYOND_LLAMA_BATCHES if beyond_llama]
    return _worst_error(ops, name, shapes)


def _faults(names: Sequence[str], error_of: Callable[[str], float], limit: float) -> Iterator[Fault]:
    for name in names:
        try:
            error = error_of(name)
        except torch.OutOfMemoryError:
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
