"""What every back end must do for kinds of attention that Llama lacks. Subclass `AttentionVariantsContract`."""

import pytest
import torch

from tests.ops.contract import check, check_alike
from tests.ops.steps import NAN, Sequences, activations, assert_same_bits, int32s, poisoned, randn, write_kv

WRITTEN = [(0, 0, 262), (1, 0, 32)]
MIXED = [(1, 32, 33), (0, 262, 270), (2, 0, 19)]


def with_sinks(ops, window=0, parts=MIXED, **shape):
    """The queries stand alone, as in a layer that reads another's KV."""
    sequences = Sequences(ops, [270, 33, 19], **shape)
    sequences.write(WRITTEN)
    batch, qkv = sequences.write(parts)
    size, sinks = sequences.layout.head_size, (2 * randn(1, sequences.heads)).to(ops.device)
    queries = qkv[:, : sequences.heads * size].contiguous()
    ops.attention(batch, queries, sequences.kv, 1, size**-0.5, window, out := poisoned(ops, *queries.shape), 0, sinks)
    return out


def latent(ops, parts=MIXED, heads=5, size=128, rotary=32):
    vector = size + rotary
    sequences = Sequences(ops, [270, 33, 19], heads=0, kv_heads=1, head_size=vector // 2, rotated=rotary)
    sequences.write(WRITTEN)
    batch, _ = sequences.write(parts)
    queries = torch.cat([activations(ops, own, 270, heads * vector)[start:end] for own, start, end in parts])
    ops.rotate(batch, queries, sequences.rope, vector)
    ops.latent_attention(
        batch, queries, sequences.kv, 1, vector**-0.5, out := poisoned(ops, len(queries), heads * size)
    )
    return out


def bidirectional(ops, window=0, parts=((1, 0, 33), (0, 0, 270), (2, 0, 19))):
    sequences = Sequences(ops, [270, 33, 19], heads=2, kv_heads=1, head_size=32)
    batch, qkv = sequences.write(parts)
    lengths = int32s(ops, [end for _, start, end in parts for _ in range(start, end)])
    return sequences.attend_written(batch._replace(lengths=lengths), qkv, window)


def row_ops(ops, width=72, run=24):
    """`run` divides `width`."""
    sequences = Sequences(ops, [40, 9])
    batch, _ = sequences.load([(0, 37, 40), (1, 7, 9)])
    summed, halved, by_position, by_run, by_element = (activations(ops, seed, 5, width) for seed in range(5))
    ops.add_scale(activations(ops, 5, 5, width), summed, 0.7)
    ops.add_scale(None, halved, 0.5)
    ops.add_scale(None, logits := randn(6, 3, 1029).to(ops.device), 3)
    ops.scale_by_position(batch, by_position, randn(7, 40).to(ops.device), run)
    ops.gate(by_run, 8 * activations(ops, 8, 5, width // run), "softplus")
    ops.gate(by_element, activations(ops, 9, 5, width), "softplus")
    gathered = poisoned(ops, 5, 3 * run)
    ops.gather_columns(activations(ops, 10, 5, width), int32s(ops, [width - 1, 0, 3, 3] * (run // 4)), gathered, run)
    normed = activations(ops, 11, 5, 24 * width)
    ops.head_norm(normed, randn(12, 1, 16 * width).to(ops.device), 0.1, first_column=4 * width)
    return [summed, halved, logits, by_position, by_run, by_element, gathered, normed]


class AttentionVariantsContract:
    @pytest.mark.parametrize("window", [0, 21])
    def test_sinks(self, ops, window):
        check(ops, lambda ops: with_sinks(ops, window), ops.dtype)

    def test_a_sink_counts_once_whether_a_row_is_decoded_or_prefilled(self, ops):
        check_alike(ops, with_sinks(ops, parts=[(0, 262, 263)]), with_sinks(ops)[1:2])

    @pytest.mark.parametrize("window", [0, 21])
    def test_bidirectional_attention(self, ops, window):
        check(ops, lambda ops: bidirectional(ops, window), ops.dtype)

    def test_bidirectional_attention_is_the_same_alone(self, ops):
        together = bidirectional(ops, parts=[(1, 0, 33), (2, 0, 19)])
        check_alike(ops, bidirectional(ops, parts=[(2, 0, 19)]), together[33:])

    def test_heads_of_512(self, ops):
        check(ops, lambda ops: with_sinks(ops, heads=2, kv_heads=1, head_size=512), ops.dtype)

    @pytest.mark.parametrize("shape", [{}, {"heads": 2, "size": 512, "rotary": 64}], ids=["small", "deepseek"])
    def test_latent_attention(self, ops, shape):
        check(ops, lambda ops: latent(ops, **shape), ops.dtype)

    def test_latent_attention_is_the_same_whether_a_row_is_decoded_or_prefilled(self, ops):
        check_alike(ops, latent(ops, parts=[(0, 262, 263)]), latent(ops)[1:2])

    @pytest.mark.parametrize("first", [262, 269], ids=["prefill", "decode"])
    def test_blocks_before_the_window_may_hold_anything(self, ops, first):
        sequences = Sequences(ops, [270])
        sequences.write([(0, 0, first)])
        before = sequences.attend([(0, first, 270)], window=21)
        write_kv(ops, sequences.kv, list(sequences.tables[0][: (first - 20) // 16]), torch.tensor(NAN))
        assert not before.isnan().any()
        assert_same_bits(sequences.attend([(0, first, 270)], window=21), before)

    def test_the_row_ops_around_attention(self, ops):
        check(ops, row_ops)
