import math
from contextlib import closing

import pytest
import torch

from asyncllm.ops.batch import Span
from asyncllm.ops.cpu.abi import DTYPES
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.library import supported_isas
from asyncllm.ops.formats.int8 import GROUP, hadamard_matrix
from tests.ops import contract
from tests.ops.steps import NAN, Sequences, assert_same_bits, matrix, randn, unaligned, weights
from tests.ops.test_cpu import everything


@pytest.fixture(params=DTYPES, ids=str)
def ops(request):
    with closing(CpuOps(request.param, threads=2)) as ops:
        yield ops


def filled(ops, weight):
    made = ops.new_matrix(*weight.shape, "int8")
    ops.fill_matrix(made, 0, weight.to(ops.dtype))
    return made


def read_back(ops, table):
    sequences, out = Sequences(ops, [table.outputs]), torch.zeros(table.outputs, table.inputs)
    ops.embed(sequences.buffer.load([Span(range(table.outputs), 0, sequences.tables[0], 0)]), table, out)
    return out


def errors(actual, expected):
    """Of each row, relative to its length."""
    return (actual.double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1)


@pytest.mark.parametrize("inputs", [1, 31, 32, 200])
def test_each_group_of_weights_keeps_seven_bits_of_its_own_size_however_it_arrives(ops, inputs):
    sizes = 10.0 ** (torch.arange(inputs) // GROUP - 3)
    weight = (randn(0, 45, inputs) * sizes).to(ops.dtype)
    table = ops.new_matrix(45, inputs, "int8")
    for first, end in ((21, 45), (0, 5), (5, 21)):
        ops.fill_matrix(table, first, unaligned(weight[first:end]))
    assert errors(read_back(ops, table) / sizes, weight / sizes).max() < 0.01
    assert_same_bits(read_back(ops, table), read_back(ops, filled(ops, weight)))


@pytest.mark.parametrize(("outputs", "inputs"), [(20, 1), (17, 3), (47, 129), (209, 1301)])
def test_a_product_is_close_and_ignores_the_batch(ops, outputs, inputs):
    x, weight = randn(0, 115, inputs), matrix(ops, 1, outputs, inputs, bias=True, format_name="int8")
    whole = contract.linear(ops, x, weight)
    assert errors(whole - weight.bias, x @ weights(ops, 1, outputs, inputs).float().T).max() < 0.025
    for rows in range(1, 20):
        assert_same_bits(contract.linear(ops, x[:rows], weight), whole[:rows])


def test_an_outlier_leaves_the_other_groups_their_precision(ops):
    x, weight = randn(0, 8, 256), weights(ops, 1, 64, 256)
    x[:, 0], weight[:, :GROUP] = 1000, 0
    assert errors(contract.linear(ops, x, filled(ops, weight)), x @ weight.float().T).max() < 0.02


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
def test_no_sum_overflows_when_inputs_line_up_with_the_weights(isa, size):
    """After the Hadamard transform, these have from 1 to 32 equal values, in one half of the group or in both."""
    one_half_first = torch.arange(GROUP).view(2, 8, 2).permute(2, 1, 0).flatten()
    steps = torch.ones(GROUP, GROUP).tril()
    transformed = torch.cat([steps, steps[:, one_half_first.argsort()], randn(0, 200, GROUP)])
    weight = torch.cat([transformed, -transformed]) @ hadamard_matrix()
    with closing(CpuOps(torch.float32, 2, isa)) as ops:
        product = contract.linear(ops, weight * size, filled(ops, weight)) / size
    lengths = weight.norm(dim=1)
    assert ((product - weight @ weight.T) / lengths / lengths[:, None]).abs().max() < 0.03


def test_zeros_stay_zeros(ops):
    x, weight = randn(0, 2, 70), randn(1, 2, 70)
    x[0] = weight[0] = 0
    assert (contract.linear(ops, x, filled(ops, weight)) != 0).tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize("broken", [NAN, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_own_row_or_output_and_no_other(ops, broken):
    x, weight = randn(0, 9, 100), randn(1, 20, 100)
    expected = contract.linear(ops, x, filled(ops, weight))
    x[4, 99] = weight[17, 70] = broken
    expected[4] = expected[:, 17] = NAN
    torch.testing.assert_close(contract.linear(ops, x, filled(ops, weight)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", supported_isas())
def test_neither_instruction_set_nor_threads_change_a_bit(ops, isa):
    expected = everything(ops, "int8")
    assert expected.isfinite().all()
    with closing(CpuOps(ops.dtype, 5, isa)) as other:
        assert_same_bits(everything(other, "int8"), expected)
