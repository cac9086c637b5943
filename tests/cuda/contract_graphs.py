"""Steps with drafts, replayed from graphs. It runs on the host, and on a GPU."""

from contextlib import closing
from unittest.mock import patch

import pytest

from asyncllm.ops.batch import BatchBuffer
from asyncllm.ops.cuda.graphs import GraphProgram
from asyncllm.ops.program import EagerProgram
from tests.ops.states import LIMITS, DeltaLayer, DeltaNet, Rows
from tests.ops.steps import Model, Sequences, activations, assert_same_bits, write_kv


def eagerly(ops, forward, buffer):
    return closing(EagerProgram(ops.pool, ops.dtype, forward, buffer))


def from_graphs(ops, forward, buffer):
    return closing(GraphProgram(ops.runtime, ops.pool, ops.dtype, forward, buffer, drafts=True))


def run_step(ops, program, spans):
    """A step from graphs may neither launch a kernel by itself nor allocate."""
    if not isinstance(program, GraphProgram):
        return program.run(spans)
    misses = ops.pool.stats().misses
    with patch.multiple(ops.runtime, launch=None, launch_triton=None, allocate_device=None):
        program.run(spans)
    assert ops.pool.stats().misses == misses


class GraphContract:
    def test_two_models_take_turns_and_replay_the_bits_of_eager_steps(self, make_ops):
        """Each step has other counts than the one before it, so what that one left in the batch would show."""
        verifying = [[(0, 0, 1, 1), (1, 0, 1, 1), (2, 0, 2, 2)], [(1, 1, 5, 4)], [(0, 1, 2, 1), (2, 2, 7, 5)]]
        drafting = [[(0, 0, 3, 0), (1, 0, 1, 0)], [(0, 3, 7, 1)], [(1, 1, 2, 1)]]

        def run(start):
            ops, results = make_ops(exact=True), []
            target = Model(ops, [7, 7, 7], heads=1, kv_heads=1, head_size=32)
            draft = Model(ops, [7, 7], hidden=32, mlp=48, heads=2, kv_heads=1, head_size=64)
            target.buffer.limits = target.limits._replace(rows=8, sequences=3, logit_rows=6)
            draft.buffer.limits = draft.limits._replace(rows=4, sequences=2, logit_rows=2)
            with start(ops, target.forward, target.buffer) as first, start(ops, draft.forward, draft.buffer) as second:
                for steps in zip(verifying, drafting, strict=True):
                    for model, program, step in zip((target, draft), (first, second), steps, strict=True):
                        run_step(ops, program, [model.span(*part) for part in step])
                        results.append(model.logits[: sum(part[3] for part in step)].clone())
            assert ops.pool.stats().live_blocks == 0
            return [*results, target.read(), draft.read()]

        for replayed, eager in zip(run(from_graphs), run(eagerly), strict=True):
            assert_same_bits(replayed, eager)

    def test_a_replay_writes_a_copy_of_the_state_after_each_guess(self, make_ops):
        """The graph has a sequence for each row, and yet one of the spans is longer than a convolution's tile."""
        steps = [[Rows(0, 0, 2, None, 0), Rows(1, 0, 1, None, 1)]]
        steps.append([Rows(1, 1, 2, 1, 1), Rows(0, 2, 13, 0, 2, ((3, 3), (10, 4), (11, 5), (12, 6)))])

        def run(start):
            ops = make_ops(exact=True)
            model = DeltaNet(ops, DeltaLayer(1, 1, 8, 8))
            limits = LIMITS._replace(rows=12, sequences=12)
            buffer = BatchBuffer(limits, ops.device, ops.upload, state_blocks=len(model.states.tables[0]))
            with start(ops, model.forward, buffer) as program:
                for step in steps:
                    run_step(ops, program, [model.states.span(rows, logit_rows=1) for rows in step])
            assert model.states.written().equal(model.states.mask(*range(7)))
            return model.kept[:2], model.states.read(*range(7))

        for replayed, eager in zip(run(from_graphs), run(eagerly), strict=True):
            assert_same_bits(replayed, eager)

    @pytest.mark.parametrize(("parts", "window"), [([(0, 765, 770)], 0), ([(1, 9, 10), (0, 700, 703)], 300)])
    def test_the_programs_of_empty_sequences_share_the_splits_and_change_no_bit(self, make_ops, parts, window):
        ops = make_ops(exact=True)
        sequences = Sequences(ops, [770, 10], heads=16, kv_heads=1, head_size=16)
        shape = sequences.layout.chunk_shape(len(sequences.all_blocks) * sequences.layout.block_size)
        write_kv(ops, sequences.kv, sequences.all_blocks, activations(ops, 0, *shape))
        assert_same_bits(sequences.attend(parts, window, padding=3), sequences.attend(parts, window))
