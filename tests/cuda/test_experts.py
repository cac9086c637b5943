"""How rows are grouped for a stack's product, and what the start of a model checks."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from asyncllm.ops.cuda import matmul, quantized
from asyncllm.ops.cuda.row_tiles import Grouping
from asyncllm.ops.cuda.workspace import Workspace
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.operands import Router
from asyncllm.ops.selftest import check
from asyncllm.ops.selftest.trials import COMMON_OP_NAMES, TrialShape
from asyncllm.ops.selftest.usage import checks_for
from tests.ops import contract_attention
from tests.ops.contract_experts import ModelWithExperts, grouped, route, skewed_choices, stack
from tests.ops.steps import Model, activations, int32s


@pytest.mark.parametrize("worst", [False, True])
def test_a_chosen_matrix_gets_the_fewest_tiles_that_hold_its_rows(make_ops, worst):
    """In the worst case, each matrix's last tile has one row."""
    ops = make_ops()
    choices = int32s(ops, [[row % 5] for row in range(45)]) if worst else skewed_choices(ops, 50, 4, 40)
    grouping = Grouping(*choices.shape, 5 if worst else 40, choices, Workspace(ops.runtime))
    tiles = grouping.cut(ops.runtime, ops.dtype, 8)
    needed = {matrix: -(-rows // 8) for matrix, rows in Counter(choices.flatten().tolist()).items()}
    assert Counter(tiles.matrices[tiles.matrices >= 0].tolist()) == needed
    real = tiles.rows >= 0
    assert sorted(tiles.rows[real].tolist()) == list(range(choices.numel()))
    assert torch.equal(choices.flatten()[tiles.rows[real]], tiles.matrices.repeat_interleave(8)[real])


@pytest.mark.usefixtures("no_checks")
@pytest.mark.parametrize(("top_k", "matrices"), [(1, 1), (2, 8), (8, 128), (6, 1024)])
def test_the_warm_up_meets_every_tile_that_a_step_can_need(make_ops, top_k, matrices):
    def tiles(rows):
        busy_rows = Grouping(rows, top_k, matrices).busy_rows
        return {("packed", quantized.choose_tile(busy_rows)), ("plain", matmul.choose_stack_tile(busy_rows))}

    ops, met = make_ops(graphs=False), set()
    buffer = SimpleNamespace(limits=SimpleNamespace(rows=8000), load=lambda spans, padding: padding)
    ops.record(lambda rows, scratch: met.update(tiles(rows)), buffer)
    assert met == set().union(*map(tiles, range(1, 8001)))


def test_the_check_at_start_has_rows_for_every_tile_of_a_stack():
    experts = TrialShape._field_defaults["experts"]
    busy_rows = [Grouping(rows, experts // 2, experts).busy_rows for rows in check.STACK_ROWS]
    assert {*map(quantized.choose_tile, busy_rows)} == {*quantized.TILES.values()}
    assert {*map(matmul.choose_stack_tile, busy_rows)} == {*map(matmul.choose_stack_tile, range(1, 1000))}


def test_a_model_is_checked_only_for_what_it_calls(make_ops):
    def checks(run, ops):
        before = dict(vars(ops))
        found = checks_for(ops, run)
        assert vars(ops) == before
        return found

    def names(model):
        scratch = SimpleNamespace(take=lambda rows, width, dtype=None: torch.empty(rows, width, dtype=dtype))
        return [name for name, _ in checks(lambda: model.forward(model.buffer.load([], padding=1), scratch), model.ops)]

    ops = make_ops()
    assert names(Model(ops, [5])) == ["attention"]
    with_bias_and_without = ["grouped_linear", "activate", "grouped_linear"]
    assert names(ModelWithExperts(ops, [5])) == ["attention", "route", *with_bias_and_without, "add_choices"]
    ((_, shape),) = checks(lambda: contract_attention.with_sinks(ops, 21, heads=6, head_size=512), ops)
    assert (shape.heads, shape.layout.head_size, shape.sinks, shape.beyond_llama, shape.cap) == (6, 512, 1, 1, 0)
    _, (_, shape) = checks(lambda: contract_attention.latent(ops), ops)
    assert (shape.heads, shape.layout.head_size, shape.latent_size) == (5, 80, 128)
    row_ops = {name for name, _ in checks(lambda: contract_attention.row_ops(ops), ops)}
    assert row_ops & set(COMMON_OP_NAMES) == {"head_norm"}


def test_the_checks_of_a_models_own_shapes_pass(make_ops, monkeypatch):
    def step():
        contract_attention.with_sinks(ops, 21, heads=2, kv_heads=1, head_size=16)
        contract_attention.latent(ops, heads=2)
        grouped(ops, activations(ops, 0, 2, 64), stack(ops, 0, 2, 8, 64), None, 2)
        grouped(ops, activations(ops, 0, 1, 64), stack(ops, 0, 2, 8, 64, "q4_k", shuffled=True), int32s(ops, [[1]]), 1)

    ops = make_ops()
    monkeypatch.setattr(check, "STACK_ROWS", [1, 3])
    monkeypatch.setattr(check, "QUANTIZED_WIDTH", 264)
    checks = checks_for(ops, step)
    assert len(checks) == 5
    assert list(check.failing_checks(ops, checks)) == []


def test_what_the_kernels_cannot_serve_is_refused(make_ops):
    ops = make_ops()
    with pytest.raises(UnsupportedError, match="1025 experts"):
        stack(ops, 0, 1025, 8, 8)
    with pytest.raises(UnsupportedError, match="1025 experts"):
        route(ops, torch.zeros(1, 1025), Router(1, "softmax", True))
    with pytest.raises(UnsupportedError, match=r"width of 60.*--backend reference"):
        grouped(ops, activations(ops, 0, 1, 60), stack(ops, 0, 2, 8, 60), None, 2)
    with pytest.raises(UnsupportedError, match=r"width of 36.*--backend reference"):
        contract_attention.row_ops(ops, width=36, run=12)
    with pytest.raises(UnsupportedError, match=r"head size 24 .*--backend reference"):
        contract_attention.latent(ops, size=32, rotary=16)
    with pytest.raises(UnsupportedError, match=r"not 128 and 256.*--backend reference"):
        contract_attention.latent(ops, size=128, rotary=128)


def test_the_check_at_start_passes_a_refusal_on(make_ops):
    """It is the first to launch a model's attention, and must not report a shape that we lack as a faulty kernel."""
    ops = make_ops()
    checks = checks_for(ops, lambda: contract_attention.latent(ops, size=128, rotary=128))
    with pytest.raises(UnsupportedError, match=r"not 128 and 256.*--backend reference"):
        list(check.failing_checks(ops, checks))
