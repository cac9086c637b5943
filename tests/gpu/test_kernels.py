"""The kernels on a real GPU: the common contract, then the sizes and timing that only a GPU has."""

from array import array

import numpy as np
import pytest
import torch

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.check import failing_ops
from tests.cuda.contract import CudaContract
from tests.cuda.contract_graphs import GraphContract
from tests.cuda.contract_recurrent import CudaRecurrentContract
from tests.cuda.contract_scaled_kv import CudaScaledKVContract
from tests.ops.contract import OpsContract, check, linear
from tests.ops.contract_attention import AttentionVariantsContract
from tests.ops.contract_experts import ExpertsContract, grouped, skewed_choices, stack
from tests.ops.contract_scaled_kv import KV_DTYPES, ScaledKVContract
from tests.ops.steps import Sequences, activations, assert_same_bits, matrix, randn, read_kv, sample, write_kv

pytestmark = pytest.mark.no_rehearsal


class TestContract(OpsContract, ExpertsContract, AttentionVariantsContract, CudaContract, CudaRecurrentContract):
    @pytest.fixture(params=[(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)], ids=str)
    def ops(self, request, make_ops):
        dtype, exact = request.param
        return make_ops(dtype, exact=exact)


class TestScaledKV(ScaledKVContract, CudaScaledKVContract):
    @pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
    def ops(self, request, make_ops):
        return make_ops(request.param, exact=True)

    @pytest.fixture(params=KV_DTYPES)
    def kv_dtype(self, request):
        return KV_DTYPES[request.param]


class TestGraphs(GraphContract):
    pass


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(32, 8, 128), (9, 3, 64), (4, 4, 96), (7, 1, 256), (8, 1, 512)]
)
def test_the_check_at_start_passes(make_ops, heads, kv_heads, head_size):
    assert (
        list(failing_ops(make_ops(), KVLayout(2, kv_heads, head_size, 16, torch.bfloat16), heads, beyond_llama=True))
        == []
    )


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (28672, 4096)])
def test_every_matmul_tile_gives_a_row_the_same_bits(make_ops, outputs, inputs):
    ops = make_ops(exact=True)
    x, weight = activations(ops, 0, 2100, inputs), matrix(ops, 1, outputs, inputs)
    whole = linear(ops, x, weight, torch.float32)
    torch.testing.assert_close(whole, x.float() @ weight.data.float().T, rtol=1e-3, atol=1e-3)
    for rows in (1, 16, 17, 33, 64, 65, 129, 256, 257, 600):
        assert_same_bits(linear(ops, x[-rows:], weight, torch.float32), whole[-rows:])


@pytest.mark.parametrize("name", ["plain", "q4_k", "mxfp4"])
def test_a_large_stack_gives_a_row_the_same_bits_in_any_batch(make_ops, name):
    ops, top_k = make_ops(exact=True), 8
    x, matrices = activations(ops, 0, 2100, 2048), stack(ops, 1, 128, 512, 2048, name)
    choices = skewed_choices(ops, 2100, top_k, 128)
    whole, expected = (
        grouped(one, x, matrices, choices, 2100 * top_k) for one in (ops, ReferenceOps(ops.dtype, "cuda"))
    )
    torch.testing.assert_close(whole, expected, rtol=0.02, atol=0.02)
    for rows in (1, 2, 64, 65, 129, 513):
        assert_same_bits(grouped(ops, x[:rows], matrices, choices[:rows], rows * top_k), whole[: rows * top_k])


@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(32, 8, 128), (9, 3, 64), (7, 1, 256), (8, 1, 512)])
def test_long_attention_is_right_and_decodes_as_it_prefills(make_ops, heads, kv_heads, head_size, window):
    ops = make_ops(exact=True)

    def start(ops):
        return Sequences(ops, [2600], heads, kv_heads, head_size)

    check(ops, lambda ops: start(ops).attend([(0, 0, 2600)], window), ops.dtype)
    sequences = start(ops)
    whole = sequences.attend([(0, 0, 2600)], window)
    for first, end in [(0, 1), (255, 257), (1024, 1025), (2599, 2600), (2040, 2070), (1001, 1400)]:
        assert_same_bits(sequences.attend([(0, first, end)], window), whole[first:end])


def test_draws_over_a_large_vocabulary_match_the_reference(make_ops):
    logits = randn(0, 48, 128257) * 4
    rows = [{"seed": row, "top_k": row % 3 * 40, "top_p": 1 - row % 4 / 8, "min_p": row % 2 / 50} for row in range(48)]
    assert sample(make_ops(), logits, rows) == sample(ReferenceOps(torch.bfloat16), logits, rows)


@pytest.mark.alone
def test_offsets_past_32_bits(make_ops):
    """One layer's keys alone hold more than 2**32 elements."""
    ops = make_ops(exact=True)
    layout = KVLayout(1, 8, 128, 16, ops.dtype)
    blocks = 2**32 // (16 * 1024) + 8
    if torch.cuda.mem_get_info()[0] < 1.1 * blocks * 16 * layout.token_bytes:
        pytest.skip("needs 18 GiB of free device memory")
    kv, buffer = ops.new_kv(layout, blocks), BatchBuffer(StepLimits(32, 1, 1, 32, 16), ops.device, ops.upload)
    rope, results = randn(1, 32, 128).to(ops.device), []
    for table in ([0, 1], [blocks - 1, blocks - 2]):
        batch = buffer.load([Span([0] * 32, 0, array("i", table), 1)])
        qkv, out = activations(ops, 0, 32, 24 * 128), activations(ops, 1, 32, 8 * 128)
        ops.rope_write_kv(batch, qkv, rope, kv, 0)
        ops.attention(batch, qkv, kv, 0, 0.1, 0, out)
        chunk = read_kv(ops, kv, table)
        assert_same_bits(chunk[:, :, :16], kv.data[:, :, table[0] * 16 : table[0] * 16 + 16])
        write_kv(ops, kv, table, -chunk)
        assert_same_bits(-chunk[:, :, :16], kv.data[:, :, table[0] * 16 : table[0] * 16 + 16])
        results.append(out)
    assert_same_bits(*results)


def test_a_pinned_buffer_is_not_reused_while_its_copy_waits(make_ops):
    ops = make_ops()
    outs = [torch.zeros(64, dtype=torch.int32, device=ops.device) for _ in range(8)]
    ops.upload(np.zeros(64, np.int32), outs[0])
    torch.cuda._sleep(10**9)
    for value, out in enumerate(outs):
        ops.upload(np.full(64, value, np.int32), out)
    assert [out.unique().tolist() for out in outs] == [[value] for value in range(8)]


@pytest.mark.alone
def test_kv_copies_do_not_wait_for_a_step(make_ops, runtime):
    ops = make_ops()
    sequences = Sequences(ops, [32])
    chunk = randn(0, *sequences.layout.chunk_shape(16)).to(ops.dtype)
    block = ops.host_pool.get(chunk.nbytes)
    staged = block.view(ops.dtype, *chunk.shape).copy_(chunk)

    def round_trip():
        ops.scatter_kv(sequences.kv, [1], staged)
        ops.gather_kv(sequences.kv, [1], staged.zero_())

    round_trip()  # loads the kernels, which does wait for the device
    with runtime.on_capture_stream():
        torch.cuda._sleep(2 * 10**9)
        step = runtime.fence()
        with torch.cuda.stream(torch.cuda.default_stream()):
            round_trip()
        assert not step.query()
    assert_same_bits(staged, chunk)
