"""How the descriptor of a step holds its recurrent states."""

from array import array
from itertools import count, islice

import pytest
import torch

from asyncllm.ops.batch import NO_SLOT, BatchBuffer, Span, StepLimits
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.state_plan import StatePlan

LIMITS, STATE_BLOCKS = StepLimits(rows=6, sequences=2, logit_rows=2, context=32, block_size=16), 4
KV, A, B, C = array("i", [1, 2]), *(array("i", range(first, first + STATE_BLOCKS)) for first in (10, 20, 30))


def new_buffer(spacings=(1,)):
    return BatchBuffer(LIMITS, torch.device("cpu"), ReferenceOps(torch.float32).upload, spacings, STATE_BLOCKS)


def tables(batch, starts, length=STATE_BLOCKS):
    return [None if at == NO_SLOT else array("i", batch.block_tables[at : at + length]) for at in starts.tolist()]


@pytest.mark.parametrize("spacings", [(1,), (6,), (1, 3)], ids=str)
def test_the_fullest_step_fits_and_only_the_blocks_of_kv_are_spaced(spacings):
    """Every sequence has a whole context and a source apart from its target, and every row has a copy."""
    blocks = count(10)
    sources, targets, copies = ([array("i", islice(blocks, STATE_BLOCKS)) for _ in range(n)] for n in (2, 2, 6))
    by_sequence = [[*enumerate(copies[:5], 28)][::-1], [(32, copies[5])]]
    plans = map(StatePlan, sources, targets, by_sequence)
    spans = [Span([0] * rows, 32 - rows, KV, 1, NO_SLOT, [KV], plan) for rows, plan in zip((5, 1), plans, strict=True)]
    batch = new_buffer(spacings).load(spans)
    assert [tables(batch, field) for field in batch.states] == [sources, targets, copies]
    for group, spacing in enumerate(spacings):
        assert tables(batch, batch.of_group(group).table_starts, 2) == [array("i", [spacing, 2 * spacing])] * 2


def test_padding_and_rows_without_a_copy_have_no_table_whatever_the_step_before_had():
    buffer, full = new_buffer(), StatePlan(A, B, [(position, C) for position in (2, 3, 4)])
    buffer.load([Span([0] * 3, 1, KV, 1, state=full)] * 2)
    batch = buffer.load([Span([0, 0], 0, KV, 1, state=StatePlan(None, A, [(2, B)]))], padding=3)
    assert [tables(batch, field) for field in batch.states] == [[None, None], [A, None], [None, B, None, None, None]]
    assert [tables(batch, field) for field in buffer.load([], padding=2).states] == [[None, None]] * 3


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "each span needs a state"),
        (StatePlan(A[:3], B), "a state takes 4 blocks, not 3"),
        (StatePlan(A[:0], B), "a state takes 4 blocks, not 0"),
        (StatePlan(None, A + B), "a state takes 4 blocks, not 8"),
        (StatePlan(A, A, [(17, B[:1])]), "a state takes 4 blocks, not 1"),
        (StatePlan(A, A, [(16, B)]), "to copy the state at 16"),
        (StatePlan(A, A, [(20, B)]), "to copy the state at 20"),
        (StatePlan(A, A, [(18, B), (18, C)]), "to copy the state at 18"),
    ],
)
def test_a_plan_that_a_step_cannot_follow_is_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        new_buffer().load([Span([0] * 3, 16, KV, 1, state=plan)])
