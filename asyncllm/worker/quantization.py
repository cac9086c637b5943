"""What `--quantization` does: it rounds a float checkpoint, or confirms how a quantized one is stored."""

from asyncllm.checkpoints.rounding import ROUNDINGS, RoundedWeights
from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.types.errors import StartupError


def float_format(name: str | None, ops: Ops) -> WeightFormat:
    """The format for weights that reach the back end as floats. One that has a format of that name rounds them."""
    return next((one for one in ops.formats if one.name == name), ops.find_format(PLAIN))


def apply_flag(name: str | None, source: WeightSource, spec: ModelSpec, ops: Ops) -> WeightSource:
    if name is None:
        return source
    if source.quantization:
        raise StartupError(f"quantization is {name!r}, but the checkpoint is {source.quantization}: leave it out")
    if name not in ROUNDINGS:
        raise StartupError(f"quantization is {name!r}, but the checkpoint is not quantized: pass int8, fp8 or nothing")
    if float_format(name, ops).name == name:
        return source
    elements = spec.matrix_elements - spec.table_elements, spec.table_elements
    return RoundedWeights(source, name, ops.device, spec.config.family.transposed, elements)
