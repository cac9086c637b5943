"""Where a step reads and writes one sequence's recurrent state. The scheduler makes this, so it needs no torch."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

StateTable: TypeAlias = "array[int]"  # the blocks that hold a state, in order; typecode "i"


class StatePlan(NamedTuple):
    """A step's sequences run in any order. Several may share a source, but not one that the step writes."""

    source: "StateTable | None"  # has the state before the first row; None for zeros
    target: StateTable  # gets the state after the last row. It may be the source
    copies: Sequence[tuple[int, StateTable]] = ()  # each gets the state at that position: after that many tokens
