"""8-bit KV on the CPU. The weights' dtype plays no part in it."""

from contextlib import closing

import pytest
import torch

from asyncllm.ops.cpu.backend import LARGEST_SCALED_HEAD, CpuOps
from asyncllm.ops.cpu.library import supported_isas
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.scaled_kv import encode, turn
from asyncllm.ops.kernels import NO_TOKEN
from asyncllm.ops.operands import KVLayout
from tests.ops.contract_scaled_kv import (
    KV_DTYPES,
    ScaledKVContract,
    attend,
    attend_latent,
    check_attention,
    check_writing,
    written,
)
from tests.ops.steps import NAN, Model, Sequences, assert_same_bits, randn, read_kv, sample, write_kv

ODD_HEADS = [
    {"heads": 7, "kv_heads": 1, "head_size": 2},
    {"heads": 4, "kv_heads": 2, "head_size": 36, "block_size": 48, "rotated": 18},
    {"heads": 3, "kv_heads": 3, "head_size": 80},
    {"heads": 200, "kv_heads": 1, "head_size": 8},
]
RAGGED_LATENT = {"heads": 0, "kv_heads": 1, "head_size": 22, "rotated": 6}


@pytest.fixture
def ops():
    with closing(CpuOps(torch.bfloat16, threads=2)) as ops:
        yield ops


@pytest.fixture(params=KV_DTYPES)
def kv_dtype(request):
    return KV_DTYPES[request.param]


class TestContract(ScaledKVContract):
    pass


@pytest.mark.parametrize("shape", ODD_HEADS, ids=str)
def test_heads_of_any_even_size(ops, kv_dtype, shape):
    check_writing(ops, kv_dtype, **shape)
    check_attention(ops, kv_dtype, lambda sequences: attend(sequences, window=40), **shape)


def test_latent_attention_of_ragged_sizes(ops, kv_dtype):
    check_attention(ops, kv_dtype, lambda sequences: attend_latent(sequences, heads=3, size=38), **RAGGED_LATENT)


@pytest.mark.parametrize("isa", supported_isas())
def test_every_code_and_tie_is_rounded_as_the_format_says(kv_dtype, isa):
    """Each head has the largest code beside the value in question, so that its scale is 1."""
    every = torch.arange(-127, 128, dtype=torch.int8).view(kv_dtype).float().nan_to_num().unique()
    ties = (every[1:] + every[:-1]) / 2
    turned = torch.cat([every, ties, ties + 2**-14, ties - 2**-14])
    turned = torch.stack([turned, every[-1].expand_as(turned)], 1)
    values = torch.cat([turn(turned) / 2, torch.tensor([[0, 0], [NAN, 1], [3e38, 3e38], [1e-40, 0]])])
    with closing(CpuOps(torch.bfloat16, 1, isa)) as ops:
        sequences = Sequences(ops, [len(values)], heads=0, kv_heads=1, head_size=2, rotated=0, kv_dtype=kv_dtype)
        batch, _ = sequences.load([(0, 0, len(values))])
        ops.rope_write_kv(batch, values.repeat(1, 2), sequences.rope, sequences.kv, 0)
        stored = read_kv(ops, sequences.kv, sequences.tables[0])[:, 0, : len(values)]
    assert_same_bits(stored, encode(values[:, None], kv_dtype, 16).expand(2, -1, -1))


@pytest.mark.parametrize("window", [0, 3, 270])
def test_every_cut_gives_the_same_bits(ops, kv_dtype, window):
    def cut(step):
        sequences = Sequences(ops, [530], heads=1, kv_heads=1, head_size=20, kv_dtype=kv_dtype)
        return torch.cat([sequences.attend([(0, at, min(at + step, 530))], window) for at in range(0, 530, step)])

    whole = cut(530)
    assert whole.isfinite().all()
    for step in (7, 16, 255):
        assert_same_bits(cut(step), whole)


def everything(ops, kv_dtype):
    sequences, latents = (
        written(ops, kv_dtype, heads=3, kv_heads=1, head_size=96),
        written(ops, kv_dtype, **RAGGED_LATENT),
    )
    results = [attend(sequences), attend(sequences, window=21, cap=2, sinks=True), attend_latent(latents, size=38)]
    ragged = written(ops, kv_dtype, heads=1, kv_heads=1, head_size=18)
    results += [attend(ragged, [(0, 300 - rows, 300)]) for rows in range(1, 8)]
    assert all(result.isfinite().all() for result in results)
    return [*results, sequences.read(), ragged.read()]


@pytest.mark.parametrize(("isa", "threads"), [(isa, n) for isa in supported_isas() for n in (1, 7)])
def test_neither_instruction_set_nor_threads_change_a_bit(ops, kv_dtype, isa, threads):
    with closing(CpuOps(ops.dtype, threads, isa)) as other:
        for pair in zip(everything(other, kv_dtype), everything(ops, kv_dtype), strict=True):
            assert_same_bits(*pair)


def attend_last(ops, kv_dtype, query, keys, values):
    sequences = Sequences(ops, [len(keys)], heads=1, kv_heads=1, rotated=0, kv_dtype=kv_dtype)
    batch, _ = sequences.load([(0, 0, len(keys))])
    qkv = torch.cat([query.expand_as(keys), keys, values], 1)
    ops.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 1)
    return sequences.attend_written(batch, qkv)[-1]


@pytest.mark.parametrize("isa", supported_isas())
def test_the_largest_codes_overflow_no_sum(isa):
    """A head with one element turns into codes that are all 127, or half of them -127."""
    heads = torch.zeros(256, 64)
    heads[:, [0, 33]] = 3
    with closing(CpuOps(torch.bfloat16, 1, isa)) as ops:
        torch.testing.assert_close(attend_last(ops, torch.int8, heads[0], heads, heads), heads[0])
        keys = torch.cat([heads[:1], -heads[1:]])
        out = attend_last(ops, torch.int8, heads[0], keys, keys)
    expected = (keys @ heads[0] / 8).softmax(0) @ keys
    torch.testing.assert_close(out, expected, rtol=0.01, atol=1e-6)


def test_small_weights_beside_a_large_one_are_not_lost(ops, kv_dtype):
    """Each of the other 255 weights is a quarter of a step, and together they are a fifth of the whole."""
    query, keys, values = torch.zeros(64), torch.zeros(256, 64), torch.zeros(256, 64)
    query[0], keys[0, 0], values[0, 0], values[1:, 1] = 8, torch.tensor(1020.0).log(), 1, 1
    out = attend_last(ops, kv_dtype, query, keys, values)
    torch.testing.assert_close(out[:2], torch.tensor([0.8, 0.2]), rtol=0, atol=0.005)


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_a_broken_position_reaches_only_the_rows_that_see_it(ops, kv_dtype, window, part):
    shape = {"heads": 1, "kv_heads": 1, "kv_dtype": kv_dtype}
    expected = Sequences(ops, [40], **shape).attend([(0, 0, 40)], window, cap=5)
    expected[20 : 21 if part == "query" else 20 + (window or 20)] = NAN
    sequences = Sequences(ops, [40], **shape)
    batch, qkv = sequences.load([(0, 0, 40)])
    qkv[20, 64 * ["query", "key", "value"].index(part)] = NAN
    ops.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 1)
    actual = sequences.attend_written(batch, qkv, window, cap=5)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_broken_value_leaves_its_sequence_no_token(ops, kv_dtype):
    model = Model(ops, [20, 20], format_name="int8", kv_dtype=kv_dtype)
    model.run([[(0, 0, 19, 0), (1, 0, 19, 0)]])
    batch, qkv = model.load([(0, 3, 4)])
    qkv[0, -1] = torch.inf
    ops.rope_write_kv(batch, qkv, model.rope, model.kv, 0)
    broken, sound = sample(ops, model.run([[(0, 19, 20, 1), (1, 19, 20, 1)]])[0], [{"temperature": 0}] * 2)
    assert broken == NO_TOKEN != sound


def test_a_shared_pool_has_the_size_that_chunks_have_and_keeps_its_blocks_apart(ops, kv_dtype):
    layouts = [KVLayout(2, 3, 64, 16, kv_dtype), KVLayout(1, 1, 32, 16, ops.dtype)]
    scaled, plain = ops.new_shared_kv(layouts, 3)
    block_bytes = 16 * scaled.layout.token_bytes
    states = ops.as_states(scaled, block_bytes // 4)
    assert scaled.data.nbytes == 3 * block_bytes
    chunks = [encode(randn(0, 2, 2, 16, 3, 64), kv_dtype, scaled.layout.width), randn(1, 2, 1, 16, 32).to(ops.dtype)]
    write_kv(ops, scaled, [0], chunks[0])
    write_kv(ops, plain, [2], chunks[1])
    ops.scatter_pages(states, [1], randn(2, 1, states.page_floats))
    assert_same_bits(read_kv(ops, scaled, [0]), chunks[0])
    assert_same_bits(read_kv(ops, plain, [2]), chunks[1])


def test_the_largest_head_works_and_a_larger_one_is_refused(ops):
    check_attention(ops, torch.int8, attend, heads=1, kv_heads=1, head_size=LARGEST_SCALED_HEAD)
    with pytest.raises(UnsupportedError, match="8-bit KV needs a head size of at most 2048, not 2050"):
        ops.new_kv(KVLayout(1, 1, LARGEST_SCALED_HEAD + 2, 16, torch.int8), 1)
