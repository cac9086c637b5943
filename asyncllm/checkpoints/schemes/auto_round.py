"""auto-round's own export of integer weights, which has the tensors of GPTQ or of AWQ."""

from functools import partial
from typing import Any

import msgspec

from asyncllm.checkpoints.schemes import awq, gptq
from asyncllm.checkpoints.schemes.scheme import Scheme, Settings, parse, require_off, require_one_of

_GPTQ_V1, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_PACKINGS = (_GPTQ_V1, _AWQ, "auto_round", "auto_round:gptqmodel")  # the last two are GPTQ's v2


class _Config(msgspec.Struct):
    bits: int
    packing_format: str
    data_type: str = "int"
    extra_config: dict[str, dict[str, Any]] = {}  # from a module, or a pattern, to the settings that differ there


def read_scheme(settings: Settings) -> Scheme:
    config = parse(settings, _Config)
    require_one_of("packing_format", config.packing_format, _PACKINGS)
    each = [{**settings, "extra_config": None, **changes} for changes in [{}, *config.extra_config.values()]]
    for one in each:
        require_off(one, "rotation_config", "spinquant_config")
    rounded = [one for one in each if parse(one, _Config).bits < 16]
    for one in rounded:
        require_one_of("data_type", parse(one, _Config).data_type, ("int",))
    if config.packing_format == _AWQ:
        return Scheme("auto-round AWQ", tuple(dict.fromkeys(map(awq.read_variant, rounded))), awq.read_module)
    v1 = config.packing_format == _GPTQ_V1
    variants = tuple(dict.fromkeys(gptq.read_variant(one, v1) for one in rounded))
    return Scheme("auto-round GPTQ", variants, partial(gptq.read_module, v1=v1))
