"""What the trials of recurrent ops are given: the layer's sizes, and the states that each span reads and writes."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncllm.ops.batch import Span
from asyncllm.ops.state_plan import StatePlan

STATES_PER_SPAN = 3  # a source, a target and a copy


class RecurrentShape(NamedTuple):
    key_heads: int = 1
    value_heads: int = 2
    key_size: int = 128
    value_size: int = 32
    taps: int = 4
    is_gated: bool = False
    page_floats: int = 5000

    @property
    def offset(self) -> int:
        """The layer's stretch begins near the end of its second page, so that even a short one crosses to the next."""
        return 2 * self.page_floats - 204


def with_states(spans: Sequence[Span], state_blocks: int) -> list[Span]:
    """A single row updates its state in place. More rows leave their source as it is, and write a copy halfway."""
    blocks = np.random.default_rng(0).permutation(len(spans) * STATES_PER_SPAN * state_blocks)
    planned = []
    for span, tables in zip(spans, blocks.reshape(len(spans), STATES_PER_SPAN, -1).tolist(), strict=True):
        source, target, copy = (array("i", table) for table in tables)
        plan = StatePlan(source if span.start else None, source)
        if halfway := len(span.tokens) // 2:
            plan = plan._replace(target=target, copies=[(span.start + halfway, copy)])
        planned.append(span._replace(state=plan))
    return planned
