"""The method `mxfp4`, which is gpt-oss's: an expert's `blocks` hold 32 FP4 codes each, and `scales` their exponents."""

from asyncllm.checkpoints.schemes.assembly import Assembly
from asyncllm.checkpoints.schemes.scheme import Scheme, Settings, Variant
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_GROUP = 32


def read_scheme(settings: Settings) -> Scheme:
    return Scheme("MXFP4", (Variant("fp4", inputs=_GROUP),), _read_module)


def _read_module(module: ModuleTensors, variants: tuple[Variant, ...]) -> QuantizedWeight | None:
    if "blocks" not in module:
        return None
    module.expect("blocks", ("U8",), (module.outputs, -(-module.inputs // _GROUP), _GROUP // 2))
    module.expect("scales", ("U8",))
    return Assembly(module, variants, "scales").finish(lambda rows: module.read("blocks", rows).flatten(1), stride=4)
