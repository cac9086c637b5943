"""What `--quantization` does: it rounds a float checkpoint, or confirms how a quantized one is stored."""

from asyncllm.checkpoints.rounding import ROUNDINGS, RoundedWeights
from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.formats.plain import PLAIN


def apply_flag(name: str | None, source: WeightSource, spec: ModelSpec, ops: Ops) -> tuple[WeightSource, WeightFormat]:
    """Gives the source to load from, and the format for its floats. `name` must have passed `check_agreement`."""
    plain = ops.find_format(PLAIN)
    if name not in ROUNDINGS or source.quantization:
        return source, plain
    if any(own.name == name for own in ops.formats):
        return source, ops.find_format(name)
    elements = spec.matrix_elements - spec.table_elements, spec.table_elements
    return RoundedWeights(source, name, ops.device, spec.config.family.transposed, elements), plain


def fastest(ops: Ops) -> str | None:
    """The flag that makes a float checkpoint run fastest on this back end."""
    best = max(ops.formats, key=lambda one: one.speedup)
    return None if best.name == PLAIN else best.name
