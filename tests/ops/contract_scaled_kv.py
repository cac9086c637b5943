"""What a back end with 8-bit KV must do. Subclass `ScaledKVContract` and give it an `ops` fixture.

Writing is judged by the format's formulas. Attention is judged on the very codes that the back end wrote, by float32
attention over what they stand for, so that the format's own error does not hide a kernel's.
"""

import math

import pytest
import torch

from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops.contract import TOLERANCES, check_alike
from tests.ops.formulas import hadamard, scaled_parts, unscaled
from tests.ops.steps import NAN, Sequences, activations, assert_same_bits, kv_poison, poisoned, randn, read_kv, write_kv

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LENGTHS = [300, 33, 19]
WRITTEN = [(0, 0, 250), (1, 0, 32)]
MIXED = [(1, 32, 33), (0, 250, 300), (2, 0, 19)]


def attend(sequences, parts=MIXED, window=0, cap=0, sinks=False):
    ops, size = sequences.ops, sequences.layout.head_size
    batch, qkv = sequences.load(parts)
    out = poisoned(ops, len(qkv), sequences.heads * size)
    sinks = (2 * randn(1, sequences.heads)).to(ops.device) if sinks else None
    ops.attention(batch, qkv, sequences.kv, 1, size**-0.5, window, out, cap, sinks)
    return out


def attend_latent(sequences, parts=MIXED, heads=5, size=128):
    ops, vector = sequences.ops, 2 * sequences.layout.head_size
    batch, _ = sequences.load(parts)
    queries = torch.cat([activations(ops, own, 300, heads * vector)[start:end] for own, start, end in parts])
    out = poisoned(ops, len(queries), heads * size)
    ops.latent_attention(batch, queries, sequences.kv, 1, vector**-0.5, out)
    return out


def written(ops, kv_dtype, **shape):
    sequences = Sequences(ops, LENGTHS, kv_dtype=kv_dtype, **shape)
    sequences.write(WRITTEN)
    sequences.write(MIXED, padding=2)
    return sequences


def check_writing(ops, kv_dtype, **shape):
    sequences, exact = written(ops, kv_dtype, **shape), written(ReferenceOps(torch.float32), None, **shape)
    codes, scales, padding = scaled_parts(sequences.read(), sequences.layout)
    turned = exact.read().double().view(codes.shape) @ hadamard(sequences.layout.head_size)
    assert torch.equal(scales.isnan(), turned[..., :1].isnan()), "no other slot may be written"
    slots = ~scales[..., 0, 0].isnan()
    codes, scales, turned = codes[slots], scales[slots], turned[slots]
    assert not padding[slots].any()
    assert (codes.abs().amax(-1) == (127 if kv_dtype == torch.int8 else 448)).all()
    # Half a step, and what the activations' own precision adds.
    half_step = 0.5 if kv_dtype == torch.int8 else 2 ** (codes.abs().log2().floor().clamp(min=-6) - 4)
    slack = 2 * torch.finfo(ops.activation_dtype).eps * turned.abs().amax(-1, keepdim=True) + 1e-5
    assert ((codes * scales - turned).abs() <= half_step * scales + slack).all()


def check_attention(ops, kv_dtype, run, **shape):
    sequences, exact = written(ops, kv_dtype, **shape), Sequences(ReferenceOps(torch.float32), LENGTHS, **shape)
    write_kv(exact.ops, exact.kv, exact.all_blocks, unscaled(sequences.read(), sequences.layout))
    # A back end that multiplies in integers rounds the queries and the softmax's weights to 8 bits too.
    precision = torch.bfloat16 if ops.describe_attention_rounding(kv_dtype) else ops.activation_dtype
    actual, expected, tolerance = run(sequences).float().cpu(), run(exact), TOLERANCES[precision]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert (actual - expected).norm() < tolerance / 2 * expected.norm()


class ScaledKVContract:
    @pytest.fixture(params=KV_DTYPES)
    def kv_dtype(self, request):
        return KV_DTYPES[request.param]

    @pytest.mark.parametrize("shape", [{}, {"heads": 3, "kv_heads": 3, "head_size": 128, "rotated": 32}], ids=str)
    def test_scaled_kv_is_written_as_the_nearest_codes(self, ops, kv_dtype, shape):
        check_writing(ops, kv_dtype, **shape)

    @pytest.mark.parametrize("options", [{}, {"window": 21, "sinks": True}, {"cap": 1.5}], ids=str)
    def test_attention_over_scaled_kv(self, ops, kv_dtype, options):
        check_attention(ops, kv_dtype, lambda sequences: attend(sequences, **options))

    def test_scaled_kv_with_larger_heads_and_blocks(self, ops, kv_dtype):
        check_attention(ops, kv_dtype, attend, heads=3, kv_heads=3, head_size=128, block_size=32)

    def test_latent_attention_over_scaled_kv(self, ops, kv_dtype):
        check_attention(ops, kv_dtype, attend_latent, heads=0, kv_heads=1, head_size=80, rotated=32)

    @pytest.mark.parametrize("window", [0, 21])
    def test_scaled_kv_gives_a_row_alike_whether_decoded_or_prefilled(self, ops, kv_dtype, window):
        """The decoded row has NaN after it, where the prefilled one has later tokens."""
        prefilled = Sequences(ops, LENGTHS, kv_dtype=kv_dtype).attend([(0, 0, 300)], window)
        sequences = Sequences(ops, LENGTHS, kv_dtype=kv_dtype)
        sequences.write([(0, 0, 261)])
        check_alike(ops, sequences.attend([(0, 261, 262)], window), prefilled[261:262])

    def test_scaled_kv_keeps_its_bits_through_a_chunk(self, ops, kv_dtype):
        source, target = written(ops, kv_dtype), Sequences(ops, LENGTHS, kv_dtype=kv_dtype, seed=1)
        for old, new in zip(source.tables, target.tables, strict=True):
            write_kv(ops, target.kv, list(new), read_kv(ops, source.kv, list(old)))
        assert_same_bits(attend(target), attend(source))

    def test_scaled_blocks_before_the_window_may_hold_anything(self, ops, kv_dtype):
        sequences = written(ops, kv_dtype)
        before = attend(sequences, window=21)
        write_kv(ops, sequences.kv, list(sequences.tables[0][: (250 - 20) // 16]), kv_poison(sequences.layout))
        assert not before.isnan().any()
        assert_same_bits(attend(sequences, window=21), before)

    @pytest.mark.parametrize("fault", [NAN, math.inf])
    @pytest.mark.parametrize("column", [4 * 64 + 5, 6 * 64 + 5], ids=["key", "value"])
    def test_a_fault_in_scaled_kv_shows_in_its_own_sequence_alone(self, ops, kv_dtype, fault, column):
        sequences = written(ops, kv_dtype)
        before = attend(sequences)
        batch, qkv = sequences.load([(0, 70, 71)])
        qkv[0, column] = fault
        ops.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 1)
        after, others = attend(sequences), [0, *range(51, 70)]
        assert after[1:51, : 2 * 64].isnan().all()
        assert_same_bits(after[others], before[others])

    @pytest.mark.parametrize("size", [0, 1e-38])
    def test_scaled_heads_may_be_zero_or_nearly_so(self, ops, kv_dtype, size):
        sequences = Sequences(ops, [40], kv_dtype=kv_dtype)
        batch, qkv = sequences.load([(0, 0, 40)])
        ops.rope_write_kv(batch, qkv.mul_(size), sequences.rope, sequences.kv, 1)
        assert (sequences.attend_written(batch, qkv).abs() <= 4 * size).all()
