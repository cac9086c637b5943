"""What the common contracts leave out of the CUDA kernels' paths. It runs on the host, and on a GPU."""

import pytest
import torch

from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.kernels import MAX_EXPERTS
from asyncllm.ops.operands import Router
from tests.ops.contract import SLOTS, check, check_alike, expand, linear, shrink
from tests.ops.contract_attention import latent, with_sinks
from tests.ops.contract_experts import CLAMPED, grouped, route, skewed_choices, stack
from tests.ops.steps import NAN, Sequences, activations, matrix, poisoned, randn, write_kv

each_format = pytest.mark.parametrize("name", [PLAIN, "q4_k"])


def lora_in_no_order(ops):
    slots = [SLOTS[index % len(SLOTS)] for index in randn(0, 270).argsort().tolist()]
    return [shrink(ops, 24, 72, slots), expand(ops, 24, 40, 72, 16, True, slots)]


class CudaContract:
    @each_format
    @pytest.mark.parametrize("in_turn", [False, True])
    def test_every_tile_of_a_stack_gives_a_row_the_same_bits_beside_rows_of_nan(self, ops, name, in_turn):
        top_k, rows = 3 if in_turn else 2, 140
        choices = None if in_turn else skewed_choices(ops, rows, top_k, 4)

        def compute(ops, count=rows, spoilt=0):
            matrices = stack(ops, 1, 3 if in_turn else 4, 24, 72, name, bias=True, shuffled=in_turn)
            x = activations(ops, 0, rows, 3 * 72 if in_turn else 72)[: count + spoilt]
            x[count:] = NAN
            own = None if in_turn else choices[: len(x)].to(ops.device)
            return grouped(ops, x.view(-1, 72), matrices, own, len(x) * top_k)[: count * top_k]

        check(ops, compute)
        whole = compute(ops)
        for count, spoilt in [(1, 0), (5, 3), (12, 1), (40, 9)]:
            check_alike(ops, compute(ops, count, spoilt), whole[: count * top_k])

    @each_format
    def test_the_most_experts(self, ops, name):
        def compute(ops):
            logits = randn(0, 2, MAX_EXPERTS)
            logits[:, -1] = 5
            choices, shares = route(ops, logits, Router(3, "sigmoid", True, groups=512, top_groups=200))
            some = stack(ops, 1, 3, 16, 32, name)
            matrices = ops.new_stack(MAX_EXPERTS, 16, 32, some.format)
            matrices.data.copy_(some.data[torch.arange(MAX_EXPERTS) % 3])
            return [choices, shares, grouped(ops, activations(ops, 0, 2, 32), matrices, choices, 6)]

        check(ops, compute)

    @pytest.mark.parametrize("name", [PLAIN, "q4_0"])
    @pytest.mark.parametrize(("rows", "experts"), [(1, 1), (3, 6), (70, 6)])
    def test_a_router_has_only_a_few_logits(self, ops, name, rows, experts):
        def compute(ops):
            router = matrix(ops, 1, experts, 64, format_name=name)
            return linear(ops, activations(ops, 0, rows, 64), router, torch.float32)

        check(ops, compute, torch.float32)

    def test_lora_with_slots_in_no_order(self, ops):
        check(ops, lambda ops: lora_in_no_order(ops) + lora_in_no_order(ops.over_choices(3)), ops.dtype)

    def test_a_clamp_keeps_a_nan(self, ops):
        x = activations(ops, 0, 1, 16)
        x[0, [1, 10]] = NAN
        ops.activate(x, out := poisoned(ops, 1, 8), CLAMPED)
        assert out[0].isnan().nonzero().flatten().tolist() == [1, 2]

    def test_norms_of_several_long_heads(self, ops):
        def compute(ops):
            ops.head_norm(qkv := activations(ops, 0, 2, 4 * 5120), randn(1, 3, 5120).to(ops.device), 0.1, 8)
            return qkv

        check(ops, compute)

    @pytest.mark.parametrize("heads", [20, 128])
    def test_latent_attention_with_more_heads_than_a_tile_has_queries(self, ops, heads):
        parts = [(1, 0, 2), (2, 0, 1)]
        check(ops, lambda ops: latent(ops, parts, heads, size=512, rotary=64), ops.dtype)

    def test_a_token_whose_heads_lie_in_two_tiles(self, ops):
        def compute(ops, first=255):
            return with_sinks(ops, window=21, parts=[(0, first, 270)], heads=7, kv_heads=1)

        check(ops, compute, ops.dtype)
        check_alike(ops, compute(ops, 262), compute(ops)[7:])

    @pytest.mark.parametrize("rows", [1, 40])
    def test_a_table_may_hold_anything_before_the_window(self, ops, rows):
        sequences, part = Sequences(ops, [100], heads=1, kv_heads=1), (0, 60, 60 + rows)
        sequences.write([(0, 0, 60)])
        expected = sequences.attend([part], window=21)
        write_kv(ops, sequences.kv, sequences.tables[0][:2], torch.tensor(NAN))
        sequences.tables[0][0] = 2**30
        check_alike(ops, sequences.attend([part], window=21), expected)
