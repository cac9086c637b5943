"""Each format's reference decoding, against what the native kernels pack and compute."""

from contextlib import closing

import pytest
import torch

from asyncllm.ops.cpu.abi import DTYPES
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops import contract
from tests.ops.steps import assert_same_bits, matrix, randn, weights
from tests.ops.test_int8 import errors, read_back

# For each format: the relative error of its weights, and the further error of its products.
ERRORS = {"plain": (0, 1e-6), "int8": (0.01, 0.02)}


@pytest.fixture(params=DTYPES, ids=str)
def ops(request):
    with closing(CpuOps(request.param, threads=2)) as ops:
        yield ops


def test_every_format_is_tested_here(ops):
    assert [one.name for one in ops.formats] == list(ERRORS)


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize(("outputs", "inputs"), [(17, 3), (32, 64), (47, 129)])
def test_the_kernels_pack_and_compute_what_the_format_decodes(ops, name, outputs, inputs):
    packed, x = matrix(ops, 0, outputs, inputs, bias=True, format_name=name), randn(2, 9, inputs)
    weight_error, product_error = ERRORS[name]
    assert packed.data.nbytes == packed.format.nbytes(outputs, inputs)
    assert errors(packed.decode(), weights(ops, 0, outputs, inputs)).max() <= weight_error
    assert torch.equal(read_back(ops, packed), packed.decode().float())
    by_reference = contract.linear(ReferenceOps(ops.dtype), x, packed)
    assert errors(contract.linear(ops, x, packed), by_reference).max() <= product_error


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("outputs", "bias"), [(64, False), (37, True)])
def test_a_product_fills_its_own_columns_and_no_others(ops, name, rows, outputs, bias):
    x, weight = randn(0, rows, 70), matrix(ops, 1, outputs, 70, bias, name)
    for backend in (ops, ReferenceOps(ops.dtype)):
        out, expected = randn(3, rows, 90), randn(3, rows, 90)
        backend.linear(x, weight, out, first_column=5)
        expected[:, 5 : 5 + outputs] = contract.linear(backend, x, weight)
        assert_same_bits(out, expected)


def test_a_format_that_a_back_end_lacks_is_refused_by_name(ops):
    with pytest.raises(UnsupportedError, match="cpu back end has no kernels for nvfp4 weights, only for plain, int8"):
        ops.new_matrix(16, 32, "nvfp4")
    with pytest.raises(UnsupportedError, match="reference back end has no kernels for int8 weights"):
        ReferenceOps(ops.dtype).new_matrix(16, 32, "int8")


def test_int8_is_first_expected_to_be_faster(ops):
    plain = ops.profile()
    assert ops.profile(ops.find_format("int8")) == plain._replace(peak_flops=2.2 * plain.peak_flops)
