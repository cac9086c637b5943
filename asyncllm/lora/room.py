"""Which modules get room in the adapters' slots, and whether a GPU has that room."""

import logging
from collections.abc import Collection, Sequence

from asyncllm.lora.places import Place
from asyncllm.lora.targets import short_name
from asyncllm.ops.backend import Ops
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

GIB = 2**30
EXPERTS = "experts"  # how the name of a layer's routed experts ends
# vLLM fuses these modules, and takes the fused name for all of its parts.
_FUSED_NAMES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def choose_places(places: Sequence[Place], only: Collection[str] | None) -> list[Place]:
    """Those whose module's name ends in one of `only`, or all if it names none."""
    known, wanted = {_ending(place) for place in places}, set[str]()
    for name in [only] if isinstance(only, str) else map(str, only or ()):
        if not (found := known & {short_name(name), *_FUSED_NAMES.get(name, ())}):
            raise StartupError(f"lora_target_modules has {name!r}, but the model has only {', '.join(sorted(known))}")
        wanted |= found
    return [place for place in places if not only or _ending(place) in wanted]


def check_room(ops: Ops, places: Sequence[Place], slots: int, max_rank: int) -> int:
    """Returns the bytes that the slots set aside. That is 0 in host memory, which is only taken as they are filled."""
    if ops.profile().uses_host_memory:
        return 0

    def nbytes(some: Sequence[Place]) -> int:
        return sum(ops.adapter_bytes(slots * one.matrices, max_rank, one.inputs, one.outputs) for one in some)

    if (needed := nbytes(places)) > (available := ops.memory().available):
        message = (
            f"too little device memory: {slots} adapter slots of rank {max_rank} need {needed / GIB:.1f} GiB, and "
            f"there are {available / GIB:.1f} beside the weights. Lower --max-loras or --max-lora-rank"
        )
        if for_experts := nbytes([place for place in places if _ending(place) == EXPERTS]):
            message += f", or leave out the experts, which take {for_experts / GIB:.1f}, with --lora-target-modules"
        raise StartupError(message)
    logger.info("The adapters' slots take %.2f GiB", needed / GIB)
    return needed


def _ending(place: Place) -> str:
    return place.module.rpartition(".")[2]
