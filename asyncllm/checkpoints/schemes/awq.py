"""AWQ's `gemm` layout: `qweight` is `[inputs, words of outputs]`."""

import msgspec
import torch
from torch import Tensor

from asyncllm.checkpoints.schemes.assembly import Assembly
from asyncllm.checkpoints.schemes.scheme import Scheme, Settings, Variant, parse, require_one_of
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_PER_WORD = 8
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "version"}


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str = "gemm"


def read_scheme(settings: Settings) -> Scheme:
    return Scheme("AWQ", (read_variant(settings),), read_module)


def read_variant(settings: Settings) -> Variant:
    config = parse({**{new: settings.get(old) for old, new in _OLDER_NAMES.items()}, **settings}, _Config)
    require_one_of("version", config.version.lower(), ("gemm",))
    require_one_of("bits", config.bits, (4,))
    return Variant("int4", inputs=config.group_size, symmetric=False)  # zero points are stored in any case


def read_module(module: ModuleTensors, variants: tuple[Variant, ...]) -> QuantizedWeight | None:
    if "qweight" not in module:
        return None
    words = -(-module.outputs // _PER_WORD)
    module.expect("qweight", ("I32",), (module.inputs, words))
    if module.inputs % 2:
        raise module.refusal("qweight", "must have an even number of inputs")
    assembly = Assembly(module, variants, "scales", transposed=True)
    module.expect("qzeros", ("I32",), (assembly.grid[1], words))
    zeros = module.read("qzeros").view(torch.uint8)
    assembly.set_zeros("qzeros", _by_output(zeros & 15, zeros >> 4, torch.arange(module.outputs)))

    def read_codes(rows: slice) -> Tensor:
        first_word = rows.start // _PER_WORD
        stored = module.read("qweight", slice(None), slice(first_word, -(-rows.stop // _PER_WORD))).view(torch.uint8)
        # Pairing the inputs' nibbles first halves the bytes that must be transposed.
        even, odd = stored[0::2], stored[1::2]
        outputs = torch.arange(rows.start, rows.stop) - first_word * _PER_WORD
        return _by_output(even & 15 | odd << 4, even >> 4 | odd & 0xF0, outputs)

    return assembly.finish(read_codes, 4)


def _by_output(low: Tensor, high: Tensor, outputs: Tensor) -> Tensor:
    """Gives a row for each output. `low` and `high` have a column for each stored byte, for one of its nibbles."""
    nibble = outputs // _PER_WORD * _PER_WORD + torch.tensor(_NIBBLE_OF_OUTPUT)[outputs % _PER_WORD]
    return torch.cat([low, high], 1).T.contiguous()[nibble % 2 * low.shape[1] + nibble // 2]
