"""Some checkpoints keep all of a layer's experts in one tensor. Here each expert's part gets a name of its own.

So `experts.gate_up_proj` is read as `experts.0.gate_proj.weight`, `experts.0.up_proj.weight` and so on, and nothing
that reads a module needs to know which of the two layouts a checkpoint has.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from asyncllm.checkpoints.shard import aligned
from asyncllm.ops.kernels import MAX_EXPERTS
from asyncllm.types.errors import StartupError

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<module>gate_up_proj|down_proj)(?:[._](?P<part>.+))?")
_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}
_GATE_AND_UP = ("gate_proj", "up_proj")
_NEVER_TRANSPOSED = ("blocks", "scales")  # MXFP4's


class ExpertPart(NamedTuple):
    """Where one expert's tensor lies in a stacked one."""

    stacked: str
    shape: tuple[int, ...]
    expert: int | None  # None for a single number that all experts share
    transposed: bool
    rows: slice | None  # the gate's or the up projection's, where they share a tensor

    def take(self, stacked: Tensor) -> Tensor:
        part = stacked if self.expert is None else stacked[self.expert]
        if self.rows is not None:
            part = aligned(part)[:, self.rows] if self.transposed else aligned(part)[self.rows]
        if self.transposed:  # torch transposes a contiguous matrix several times as fast as any other
            part = aligned(part).contiguous().T
        return part.contiguous()


def expert_parts(names: Collection[str], shape_of: Callable[[str], tuple[int, ...]]) -> dict[str, ExpertPart]:
    """An expert is `[outputs, inputs]`, with the gate's rows first.

    In gpt-oss it is transposed, and the two alternate. Shapes can't show that, but only gpt-oss has stacked biases.
    """
    matches = [match for name in names if (match := _STACKED.fullmatch(name))]
    counts: dict[str, int] = {}
    for match in matches:
        if (shape := shape_of(match.string)) and counts.setdefault(match["experts"], shape[0]) != shape[0]:
            others = counts[match["experts"]]
            raise StartupError(f"tensor {match.string} has {shape[0]} experts, but another beside it has {others}")
    parts = {}
    for match in matches:
        stacked, part = match.string, _PARTS.get(match["part"], match["part"])
        whole, gpt_oss_layout = shape_of(stacked), f"{match['experts']}.gate_up_proj_bias" in names
        transposed = gpt_oss_layout and len(whole) == 3 and part not in _NEVER_TRANSPOSED
        shape = whole[:0:-1] if transposed else whole[1:]
        modules: dict[str, slice | None] = {"down_proj": None}
        if match["module"] == "gate_up_proj":
            modules = dict.fromkeys(_GATE_AND_UP)
            if shape and shape[0] > 1:  # otherwise it is a scale that the two share
                half, odd = divmod(shape[0], 2)
                if odd:
                    raise StartupError(
                        f"tensor {stacked} has shape {list(whole)}, which gate and up can't share evenly"
                    )
                halves = (slice(0, None, 2), slice(1, None, 2)) if gpt_oss_layout else (slice(half), slice(half, None))
                shape, modules = (half, *shape[1:]), dict(zip(_GATE_AND_UP, halves, strict=True))
        # One more than a layer may have is enough to show that there are too many.
        for expert in range(min(counts.get(match["experts"], 0), MAX_EXPERTS + 1)):
            for module, rows in modules.items():
                own = ExpertPart(stacked, shape, expert if whole else None, transposed, rows)
                parts[f"{match['experts']}.{expert}.{module}.{part}"] = own
    return parts
