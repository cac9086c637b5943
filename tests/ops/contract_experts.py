"""What every back end must do for experts. Subclass `ExpertsContract` and give it an `ops` fixture."""

from dataclasses import replace

import pytest
import torch

from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.kernels import Activation
from asyncllm.ops.operands import Router
from tests.ops.contract import LENGTHS, STEPS, check, check_alike, linear
from tests.ops.encodings import ENCODINGS, random_rows
from tests.ops.steps import NAN, Model, activations, int32s, matrix, poisoned, randn, weights

CLAMPED = Activation(1.702, 0, limit=1.5, up_offset=1)
ROUTERS = {
    "softmax": Router(8, "softmax", normalize=True),
    "unnormalized": Router(3, "softmax", normalize=False, expert_scales=1 + randn(1, 72) / 4),
    "sigmoid": Router(5, "sigmoid", normalize=True, scale=2.5, choice_bias=randn(2, 72) / 4, epsilon=0.5),
    "grouped": Router(6, "sigmoid", normalize=False, choice_bias=randn(3, 72) / 4, groups=8, top_groups=3),
}


def route(ops, logits, router):
    router = Router._make(field.to(ops.device) if torch.is_tensor(field) else field for field in router)
    choices = int32s(ops, [[-7] * router.top_k] * len(logits))
    shares = poisoned(ops, len(logits), router.top_k, dtype=torch.float32)
    ops.route(logits.to(ops.device), router, choices, shares)
    return [choices, shares]


def stack(ops, seed, count, outputs, inputs, format_name=PLAIN, bias=False, shuffled=False):
    """`format_name` may also name one of ENCODINGS."""
    if encoding := ENCODINGS.get(format_name):
        orders = randn(seed, count, inputs).argsort() if shuffled else None
        made = ops.new_stack(count, outputs, inputs, Packed(encoding), orders)
        for index in range(count):
            ops.fill_quantized(made[index], 0, random_rows(encoding, seed + index, outputs, inputs))
    else:
        made = ops.new_stack(count, outputs, inputs, ops.find_format(format_name))
        for index in range(count):
            ops.fill_matrix(made[index], 0, weights(ops, seed + index, outputs, inputs))
    return replace(made, bias=randn(seed, count, outputs).to(ops.device)) if bias else made


def skewed_choices(ops, rows, top_k, count):
    """Every row chooses matrix 1, and none chooses the last."""
    merits = randn(rows, rows, count - 1)
    merits[:, 1] = 9
    return int32s(ops, merits.topk(top_k).indices.roll(1, 1).tolist())


def grouped(ops, x, matrices, choices, rows_out, margin=0):
    out = poisoned(ops, rows_out, matrices.outputs + 2 * margin)
    ops.grouped_linear(x, matrices, choices, out, margin)
    return out


def added(ops, rows, top_k, width, add):
    out = activations(ops, 1, rows, width) if add else poisoned(ops, rows, width)
    ops.add_choices(activations(ops, 0, rows * top_k, width), randn(2, rows, top_k).to(ops.device), add, out)
    return out


def slots_by_choice(ops, choices):
    out = int32s(ops, [[-7] * (2 if choices else 5)] * 3)
    ops.choice_slots(int32s(ops, [2, -1, 0]), choices and int32s(ops, choices), 5, out)
    return out


class ModelWithExperts(Model):
    """The experts follow the dense model, on its logit rows, so their ops run over a multiple of that count."""

    def __init__(self, ops, lengths, format_name=PLAIN, **shape):
        super().__init__(ops, lengths, format_name=format_name, **shape)
        self.router = matrix(ops, 7, 8, self.hidden)
        self.ups = stack(ops, 8, 8, 2 * self.mlp, self.hidden, format_name, bias=True)
        self.downs = stack(ops, 9, 8, self.hidden, self.mlp, format_name)

    def head(self, ops, scratch, states, logits):
        rows, top_k = len(states), 3
        merits, shares = scratch.take(rows, 8, torch.float32), scratch.take(rows, top_k, torch.float32)
        choices = scratch.take(rows, top_k, torch.int32)
        widths = (2 * self.mlp, self.mlp, self.hidden)
        up, activated, down = (scratch.take(rows, top_k * width).view(-1, width) for width in widths)
        ops.linear(states, self.router, merits)
        ops.route(merits, Router(top_k, "softmax", normalize=True), choices, shares)
        ops.grouped_linear(states, self.ups, choices, up)
        ops.over_choices(top_k).activate(up, activated, CLAMPED)
        ops.grouped_linear(activated, self.downs, choices, down)
        ops.add_choices(down, shares, True, states)
        super().head(ops, scratch, states, logits)


class ExpertsContract:
    @pytest.mark.parametrize("name", ROUTERS)
    def test_route(self, ops, name):
        check(ops, lambda ops: route(ops, 2 * randn(0, 19, 72), ROUTERS[name]), torch.float32)

    @pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
    def test_a_tie_goes_to_the_lowest_expert(self, ops, scoring):
        logits = torch.zeros(2, 72)
        logits[1, [70, 33, 40, 5]] = torch.tensor([1.0, 1, 2, 1])
        assert route(ops, logits, Router(3, scoring, True))[0].tolist() == [[0, 1, 2], [40, 5, 33]]

    def test_a_tie_goes_to_the_lowest_group(self, ops):
        logits = torch.zeros(1, 12)
        logits[0, [11, 7, 4]] = 1
        assert route(ops, logits, Router(3, "sigmoid", True, groups=4, top_groups=2))[0].tolist() == [[4, 7, 3]]

    @pytest.mark.parametrize("name", ROUTERS)
    def test_a_row_of_nan_gets_experts_that_exist(self, ops, name):
        choices, shares = route(ops, torch.full((1, 72), NAN), ROUTERS[name])
        assert len(set(choices[0].tolist()) & set(range(72))) == ROUTERS[name].top_k
        assert shares.isnan().all()

    @pytest.mark.parametrize("rows", [1, 5, 140])
    @pytest.mark.parametrize("x_by_choice", [False, True])
    def test_grouped_linear(self, ops, rows, x_by_choice):
        def compute(ops):
            x, choices = activations(ops, 0, 3 * rows if x_by_choice else rows, 72), skewed_choices(ops, rows, 3, 7)
            return grouped(ops, x, stack(ops, 1, 7, 56, 72, bias=not x_by_choice), choices, 3 * rows, margin=8)

        check(ops, compute)

    def test_without_choices_a_row_takes_every_matrix_in_turn(self, ops):
        check(ops, lambda ops: grouped(ops, activations(ops, 0, 15, 64), stack(ops, 1, 5, 40, 64), None, 15))

    @pytest.mark.parametrize("name", [PLAIN, *ENCODINGS])
    def test_a_grouped_product_is_that_of_each_chosen_matrix_in_any_batch(self, ops, name):
        matrices = stack(ops, 1, 4, 40, 328, name, bias=True, shuffled=name == "awq")
        x, choices = activations(ops, 0, 21, 328), skewed_choices(ops, 21, 2, 4)
        whole = grouped(ops, x, matrices, choices, 42)
        alone = torch.stack([linear(ops, x, matrices[index]) for index in range(3)])
        expected = alone[choices.flatten(), torch.arange(42, device=ops.device) // 2].float()
        assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 4 * torch.finfo(whole.dtype).eps + 1e-6
        check_alike(ops, grouped(ops, x[20:], matrices, choices[20:], 2), whole[40:])

    @pytest.mark.parametrize("add", [True, False])
    def test_add_choices(self, ops, add):
        check(ops, lambda ops: added(ops, 9, 3, 72, add))

    def test_choice_slots(self, ops):
        assert slots_by_choice(ops, [[4, 0], [1, 2], [3, 1]]).tolist() == [[14, 10], [-1, -1], [3, 1]]
        assert slots_by_choice(ops, None).tolist() == [[10, 11, 12, 13, 14], [-1] * 5, [0, 1, 2, 3, 4]]

    def test_a_clamped_activation(self, ops):
        def compute(ops):
            ops.activate(activations(ops, 0, 5, 144), out := poisoned(ops, 5, 72), CLAMPED)
            return out

        check(ops, compute)

    def test_a_recording_with_experts_gives_a_row_the_same_logits_in_any_step(self, ops):
        mixed = ModelWithExperts(ops, LENGTHS).run(STEPS)[-1][:1]
        check_alike(ops, ModelWithExperts(ops, LENGTHS).run([[(0, 0, 41, 5)]])[0][-1:], mixed)
