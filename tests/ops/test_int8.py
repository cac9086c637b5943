import math
from contextlib import closing

import pytest
import torch
from torch.nn.functional import pad

from asyncllm.ops.batch import Span
from asyncllm.ops.cpu.int8 import GROUP, Int8Ops
from asyncllm.ops.cpu.library import DTYPES, supported_isas
from tests.ops import contract
from tests.ops.steps import NAN, Sequences, assert_same_bits, matrix, randn, unaligned, weights
from tests.ops.test_cpu import everything


@pytest.fixture(params=DTYPES, ids=str)
def ops(request):
    with closing(Int8Ops(request.param, threads=2)) as ops:
        yield ops


def rounded(weight):
    """The format, spelled out: each group of a row is a bfloat16 scale times integers from -127 to 127."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).view(len(weight), -1, GROUP)
    scales = (groups.abs().amax(2, keepdim=True).clamp(min=2**-100) / 127).bfloat16().float()
    integers = (groups * (1 / scales)).round()
    assert integers.abs().max() <= 127
    return (integers * scales).flatten(1)[:, : weight.shape[1]]


def filled(ops, weight):
    made = ops.new_matrix(*weight.shape)
    ops.fill_matrix(made, 0, weight.to(ops.dtype))
    return made


def read_back(ops, table):
    sequences, out = Sequences(ops, [table.outputs]), torch.zeros(table.outputs, table.inputs)
    ops.embed(sequences.buffer.load([Span(range(table.outputs), 0, sequences.tables[0], 0)]), table, out)
    return out


@pytest.mark.parametrize("inputs", [1, 63, 64, 200])
def test_weights_are_rounded_by_group_however_they_arrive(ops, inputs):
    weight = (randn(0, 45, inputs) * torch.logspace(-3, 2, inputs)).to(ops.dtype)
    weight[3] = 0
    table = ops.new_matrix(45, inputs)
    for first, end in ((21, 45), (0, 5), (5, 21)):
        ops.fill_matrix(table, first, unaligned(weight[first:end]))
    assert torch.equal(read_back(ops, table), rounded(weight))


def test_no_scale_takes_a_weight_past_127():
    every = torch.arange(0x3F80_0000, 0x4000_0000, 0x400, dtype=torch.int32).view(torch.float32)[:, None]
    with closing(Int8Ops(torch.float32)) as ops:
        product = contract.linear(ops, torch.ones(1, 1), filled(ops, torch.cat([every, -every])))
    torch.testing.assert_close(product[0], torch.cat([every, -every])[:, 0], rtol=1 / 250, atol=0)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 3), (47, 129), (209, 1301)])
def test_a_product_loses_only_the_weights_rounding_and_ignores_the_batch(ops, outputs, inputs):
    x, weight = randn(0, 115, inputs), matrix(ops, 1, outputs, inputs, bias=True)
    whole = contract.linear(ops, x, weight)
    expected = x.double() @ rounded(weights(ops, 1, outputs, inputs)).double().T + weight.bias
    torch.testing.assert_close(whole.double(), expected, rtol=0, atol=3e-4)
    for rows in range(1, 20):
        assert_same_bits(contract.linear(ops, x[:rows], weight), whole[:rows])


@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e30])
def test_the_largest_sums_do_not_overflow(ops, size):
    x = torch.full((2, 4096), size) * torch.tensor([[1.0], [-1.0]])
    product = contract.linear(ops, x, filled(ops, torch.full((1, 4096), 127.0)))
    torch.testing.assert_close(product, x[:, :1] * 127 * 4096, rtol=1e-5, atol=0)


@pytest.mark.parametrize("broken", [NAN, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_own_row_or_output_and_no_other(ops, broken):
    x, weight = randn(0, 9, 100), randn(1, 20, 100)
    expected = contract.linear(ops, x, filled(ops, weight))
    x[4, 99] = weight[17, 70] = broken
    expected[4] = expected[:, 17] = NAN
    torch.testing.assert_close(contract.linear(ops, x, filled(ops, weight)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", supported_isas())
def test_neither_instruction_set_nor_threads_change_a_bit(ops, isa):
    expected = everything(ops)
    assert expected.isfinite().all()
    with closing(Int8Ops(ops.dtype, 5, isa)) as other:
        assert_same_bits(everything(other), expected)
