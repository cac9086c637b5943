"""What `--quantization` does: it rounds a float checkpoint, or confirms how a quantized one is stored."""

from asyncllm.checkpoints.rounding import RoundedWeights
from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.formats.plain import PLAIN


def float_format(name: str | None, source: WeightSource, ops: Ops) -> WeightFormat:
    """The format for weights that reach the back end as floats. One that has a format of that name rounds them."""
    own = [one for one in ops.formats if one.name == name and not source.quantization]
    return own[0] if own else ops.find_format(PLAIN)


def apply_flag(name: str | None, source: WeightSource, spec: ModelSpec, ops: Ops) -> WeightSource:
    """`name` must have passed `check_agreement`."""
    if name is None or source.quantization or float_format(name, source, ops).name == name:
        return source
    elements = spec.matrix_elements - spec.table_elements, spec.table_elements
    return RoundedWeights(source, name, ops.device, spec.config.family.transposed, elements)
