"""Which steps have graphs, and what those cost."""

import pytest

from asyncllm.ops.batch import StepLimits
from asyncllm.ops.cuda import attention
from asyncllm.ops.cuda.graphs import choose_buckets
from tests.cuda.contract_graphs import GraphContract
from tests.ops.steps import Model, Sequences


class TestContract(GraphContract):
    pass


@pytest.mark.parametrize(
    ("sequences", "more"), [(1, [2, 4, 8, 16, 32]), (3, [4, 8, 16, 32, 64, 96]), (48, [64, 128, 256]), (256, [])]
)
def test_drafts_add_few_graphs_and_by_default_none(sequences, more):
    limits = StepLimits(8192, sequences, max(sequences, 128), 4096, 16)
    assert choose_buckets(limits, drafts=True) == [*choose_buckets(limits, drafts=False), *more]


@pytest.mark.usefixtures("no_checks")
@pytest.mark.parametrize(("exact", "graphs", "replays"), [(True, 3, 1), (False, 1, 0)])
def test_only_an_exact_engine_has_graphs_for_drafts(make_ops, monkeypatch, exact, graphs, replays):
    ops, captures, replayed = make_ops(exact=exact), [], []
    model = Model(ops, [4])
    model.buffer.limits = model.limits._replace(rows=4, sequences=1)
    monkeypatch.setattr(ops.runtime, "capture", lambda step: captures.append(step) or (lambda: replayed.append(step)))
    ops.record(lambda batch, scratch: None, model.buffer).run([model.span(0, 0, 3, logit_rows=3)])
    assert (len(captures), len(replayed)) == (graphs, replays)


def test_padding_does_not_leave_one_program_with_all_the_splits(make_ops, monkeypatch):
    """The padded grid is so large that it has only one program for each tile."""
    ops, counted = make_ops(), attention._start.fn
    ops.runtime.multiprocessors, started = 1, []
    monkeypatch.setattr(attention, "_start", lambda *arguments: started.append(1) or counted(*arguments))
    monkeypatch.setattr(attention, "_merge_splits", None)
    launch = ops.runtime.launch_triton
    monkeypatch.setattr(ops.runtime, "launch_triton", lambda kernel, *rest: kernel and launch(kernel, *rest))
    sequences = Sequences(ops, [600], heads=1, kv_heads=1, head_size=16)
    sequences.kv.data.zero_()
    sequences.attend([(0, 598, 600)], padding=4)
    assert len(started) == 3
