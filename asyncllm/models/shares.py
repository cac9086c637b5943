"""Which part of a matrix one rank holds, and which numbers of ranks a model allows.

A part of a layer shares out its heads, or the inner width of its MLP. Its first products then give each rank the
activations of its own heads, with no exchange. The projection back to the residual stream is split in one of two ways:

- By its outputs. The ranks gather its inputs, each computes some outputs in full, and they gather those. No sum is
  split, so the bits are those of one rank.
- By its inputs. Each rank multiplies what it has, and the results are added. That is one exchange instead of two, but
  the order of sums depends on the number of ranks. So only a back end that is not exact anyway does this.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from asyncllm.ops.rank_group import RankGroup

WIDTH_STEP = 8  # the CUDA kernels take widths in these steps. The CPU follows, so that a size works on any device


class Share(NamedTuple):
    """None stands for all."""

    outputs: Sequence[range] | None = None  # in ascending order
    inputs: range | None = None
    members: range | None = None  # of a stack

    @classmethod
    def of_each(cls, ranks: RankGroup, widths: Sequence[int]) -> Self:
        """For outputs that are stretches of these widths, each of which is shared out."""
        return cls.within(widths, map(ranks.share, widths))

    @classmethod
    def within(cls, widths: Sequence[int], own: Iterable[range]) -> Self:
        """`own` has the outputs to keep of each stretch, counted from its start."""
        starts = accumulate(widths, initial=0)
        return cls([range(start + one.start, start + one.stop) for start, one in zip(starts, own, strict=False)])

    def section(self, first: int, count: int) -> Self:
        """The share of the `count` outputs from `first` on, as if they were a matrix of their own."""
        runs = [range(first, first + count)] if self.outputs is None else self.outputs
        cut = (range(max(run.start - first, 0), min(run.stop - first, count)) for run in runs)
        return self._replace(outputs=[run for run in cut if run])

    def count_outputs(self, whole: int) -> int:
        return whole if self.outputs is None else sum(map(len, self.outputs))

    def count_inputs(self, whole: int) -> int:
        return whole if self.inputs is None else len(self.inputs)

    def own_members(self, whole: int) -> range:
        return range(whole) if self.members is None else self.members

    def take_outputs(self, whole: Tensor, dim: int = 0) -> Tensor:
        runs = [whole] if self.outputs is None else [whole.narrow(dim, run.start, len(run)) for run in self.outputs]
        return runs[0] if len(runs) == 1 else torch.cat(runs, dim)

    def take_inputs(self, whole: Tensor) -> Tensor:
        return whole if self.inputs is None else whole[..., self.inputs.start : self.inputs.stop]


WHOLE = Share()


class SplitDimension(NamedTuple):
    """Something that a part shares out evenly among the ranks."""

    name: str  # for messages, with {} in place of the total
    total: int
    step: int = 1  # each rank's share must be a multiple of this
    may_repeat: bool = False  # if there are fewer than ranks, several ranks may hold the same one

    @classmethod
    def width(cls, name: str, total: int) -> Self:
        return cls(f"{name} of {{}} in steps of {WIDTH_STEP}", total, WIDTH_STEP)

    def allows(self, ranks: int) -> bool:
        return self.total % (ranks * self.step) == 0 or (self.may_repeat and ranks % self.total == 0)

    def __str__(self) -> str:
        return self.name.format(self.total)
