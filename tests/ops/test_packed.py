"""The CPU's kernels for quantized weights, beyond the contract that every back end meets."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.library import supported_isas
from asyncllm.ops.formats.encoding import Encoding, Factor
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.stored import NO_BIT, BlockLayout, QuantizedRows, join_parts
from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops.contract import linear
from tests.ops.encodings import ENCODINGS, quantized_matrix, random_rows
from tests.ops.steps import NAN, assert_same_bits, randn
from tests.ops.test_int8 import errors, read_back

each_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)


@pytest.fixture
def ops():
    with closing(CpuOps(torch.float16, threads=2)) as ops:
        yield ops


def filled(ops, rows, inputs):
    made = ops.new_quantized(len(rows.data), inputs, rows.layout.encoding)
    ops.fill_quantized(made, 0, rows)
    return made


@each_encoding
@pytest.mark.parametrize("inputs", [3, 777])
def test_neither_the_batch_nor_the_instruction_set_nor_threads_change_a_bit(ops, encoding, inputs):
    x, weight = randn(0, 270, inputs), quantized_matrix(ops, encoding, 1, 37, inputs, bias=True, shuffled=inputs > 3)
    whole = linear(ops, x, weight)
    for isa in supported_isas():
        with closing(CpuOps(torch.float16, 3, isa)) as other:
            for rows in range(1, 15):
                assert_same_bits(linear(other, x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("outputs", [16 * 6, 16 * 7 - 3, 16 * 45])
def test_few_rows_give_the_same_bits_however_the_panels_are_shared_out(ops, outputs):
    x, weight = randn(0, 9, 1024), quantized_matrix(ops, ENCODINGS["q4_k"], 1, outputs, 1024)
    assert_same_bits(linear(ops, x[:1], weight), linear(ops, x, weight)[:1])


@each_encoding
def test_rounding_the_activations_costs_under_one_percent(ops, encoding):
    x, weight = randn(0, 20, 1024), quantized_matrix(ops, encoding, 1, 64, 1024)
    exact = x @ weight.decode().T
    assert (linear(ops, x, weight) - exact).norm() / exact.norm() < (1e-6 if encoding.codes == "fp8" else 0.008)


@each_encoding
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_no_sum_overflows_when_the_largest_inputs_meet_any_code(encoding, size):
    codes = torch.arange(2**encoding.code_bits).byte()[:, None].expand(-1, 64)
    x = torch.tensor([[size], [-size]]).expand(-1, 64).repeat(3, 1)
    for isa in supported_isas():
        with closing(CpuOps(torch.float32, 1, isa)) as ops:
            weight = filled(ops, random_rows(encoding, 0, len(codes), 64, codes), 64)
            for rows in (x[:2], x):
                assert errors(linear(ops, rows, weight), rows.double() @ weight.decode().double().T).max() < 1e-4


def test_an_outlier_leaves_the_other_groups_their_precision(ops):
    codes = torch.randint(16, (64, 256), generator=torch.Generator().manual_seed(0)).byte()
    x = randn(0, 8, 256)
    x[:, 0], codes[:, :32] = 10_000, 8
    weight = filled(ops, random_rows(ENCODINGS["q4_0"], 0, 64, 256, codes), 256)
    assert errors(linear(ops, x, weight), x @ weight.decode().T).max() < 0.01


@pytest.mark.parametrize("name", ["q4_k", "q8_0"])
@pytest.mark.parametrize("broken", [NAN, math.inf, -math.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(ops, name, broken):
    x, weight = randn(0, 9, 300), quantized_matrix(ops, ENCODINGS[name], 1, 20, 300)
    x[0] = 0
    expected = linear(ops, x, weight)
    assert not expected[0].any()
    x[4, 299], expected[4] = broken, NAN
    torch.testing.assert_close(linear(ops, x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("factor_type", "dtype"),
    [
        ("float16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("e4m3", torch.float8_e4m3fn),
        ("e8m0", torch.float8_e8m0fnu),
    ],
)
def test_every_finite_scale_is_read_and_every_other_is_found(ops, factor_type, dtype):
    encoding, bits = Encoding("int2", Factor(factor_type, 16)), torch.int16 if dtype.itemsize == 2 else torch.uint8
    every = torch.arange(256**dtype.itemsize).to(bits)

    def table(scales):
        ones = torch.ones(len(scales), 16 * scales.shape[1], dtype=torch.uint8)
        return filled(ops, join_parts(encoding, ones, 8, scale=scales), ones.shape[1])

    is_finite = every.view(dtype).float().isfinite()
    scales = torch.where(is_finite, every, 0).view(8, -1)
    expected = scales.view(dtype).float().repeat_interleave(16, 1)
    assert torch.equal(read_back(ops, finite := table(scales)), expected)
    assert torch.equal(finite.decode(), expected)
    assert finite.format.has_finite_factors(finite.data)
    for place, broken in enumerate(every[~is_finite][:: 1 if dtype.itemsize == 1 else 127]):
        scales = torch.zeros(19, 21, dtype=bits)
        scales[18 - place, 20 - place] = broken
        assert not finite.format.has_finite_factors(table(scales).data)


@pytest.mark.parametrize("seed", range(4))
def test_bits_are_found_wherever_a_file_keeps_them(ops, seed):
    """With missing bits, bits that are named twice, flipped bits, and a block whose size is no multiple of a word."""
    encoding, random = ENCODINGS["q3_k"], np.random.default_rng(seed)
    positions = {name: random.integers(NO_BIT, 8 * 110, own.shape) for name, own in Packed(encoding).positions.items()}
    positions["block_scale"][0, 14] = NO_BIT  # so that it is finite
    layout = BlockLayout("shuffled", encoding, 110, positions, {"codes": 0b101, "scale": 0xE0})
    rows = QuantizedRows(layout, torch.from_numpy(random.integers(0, 256, (21, 220), np.uint8)))

    def values(name):
        stored = np.unpackbits(rows.data.numpy().reshape(21, 2, 110), -1, bitorder="little")
        own = np.where(positions[name] == NO_BIT, 0, stored[..., positions[name]]).astype(int)
        return (own << np.arange(own.shape[-1])).sum(-1).reshape(21, -1) ^ layout.inverted.get(name, 0)

    block_scales = values("block_scale").astype(np.uint16).view(np.float16).astype(np.float32)
    scales = block_scales.repeat(16, 1) * values("scale").astype(np.int8)
    expected = torch.from_numpy(scales.repeat(16, 1) * (values("codes") - 4).astype(np.float32))
    for back_end in (ops, ReferenceOps(torch.float32)):
        assert torch.equal(filled(back_end, rows, 512).decode(), expected)


def test_decoding_needs_little_memory_besides_its_result(ops):
    matrix, sizes = quantized_matrix(ops, ENCODINGS["q6_k"], 0, 2500, 1000), {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
                sizes[result.untyped_storage().data_ptr()] = result.untyped_storage().nbytes()
            return result

    with Watch():
        weights = matrix.decode()
    del sizes[weights.data_ptr()]
    assert max(sizes.values()) < weights.nbytes / 2
    assert torch.equal(weights, read_back(ops, matrix))


def test_rows_that_do_not_fit_a_matrix_are_refused(ops):
    matrix = ops.new_quantized(16, 512, ENCODINGS["q4_0"])
    for first_row, name, inputs in [(1, "q4_0", 512), (0, "q5_0", 512), (0, "q4_0", 256)]:
        with pytest.raises(ValueError, match="don't fit"):
            ops.fill_quantized(matrix, first_row, random_rows(ENCODINGS[name], 0, 16, inputs))
    with pytest.raises(ValueError, match="no float weights"):
        ops.fill_matrix(matrix, 0, randn(0, 16, 512).half())
