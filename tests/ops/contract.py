"""What every back end must do. Subclass `OpsContract` and give it an `ops` fixture.

Widths are multiples of 8 and heads have 64 or 128 elements, which every back end serves.
"""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from asyncllm.ops.batch import NO_SLOT, Span
from asyncllm.ops.kernels import ACTIVATIONS, NO_TOKEN
from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops.encodings import ENCODINGS, eight_bit_activations, quantized_matrix, random_rows
from tests.ops.formulas import FormulaOps
from tests.ops.steps import (
    NAN,
    Model,
    Sequences,
    activations,
    assert_same_bits,
    int32s,
    matrix,
    poisoned,
    randn,
    read_kv,
    sample,
    unaligned,
    weights,
    write_kv,
)

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SENTINEL = 123.0
# Slot 3 is the first past the last.
SLOTS = [0, NO_SLOT, 2, 3, 1, 2, 1000, -2, 0]
PREFILL_SLOTS = [slot for row, slot in enumerate(SLOTS) for _ in range(50 - 5 * row)]
# A first chunk with no logits, prefill beside decoding, then decoding alone.
LENGTHS = [41, 19, 3]
STEPS = [
    [(0, 0, 21, 0)],
    [(1, 0, 17, 3), (2, 0, 1, 1)],
    [(2, 1, 2, 1), (0, 21, 40, 1), (1, 17, 18, 1)],
    [(0, 40, 41, 1), (1, 18, 19, 1), (2, 2, 3, 1)],
]


def assert_close(actual, expected, precision):
    tolerance = TOLERANCES[precision]
    torch.testing.assert_close(actual.float().cpu(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=True)


def oracle_for(ops):
    """The reference judges the other back ends, but not itself."""
    return FormulaOps(ops.dtype) if type(ops) is ReferenceOps else ReferenceOps(ops.dtype)


def check(ops, compute, precision=None):
    """`compute(ops)` returns a tensor, or a list of them, that must be close to the oracle's."""
    actual, expected = compute(ops), compute(oracle_for(ops))
    for pair in zip(actual, expected, strict=True) if isinstance(actual, list) else [(actual, expected)]:
        assert_close(*pair, precision or ops.activation_dtype)


def check_alike(ops, actual, expected):
    """Two ways to the same rows: an exact back end gives the same bits."""
    assert not expected.isnan().any()
    if ops.exact:
        assert_same_bits(actual, expected)
    else:
        assert_close(actual, expected.cpu(), ops.dtype)


def linear(ops, x, weight, dtype=None):
    out = poisoned(ops, len(x), weight.outputs, dtype=dtype)
    ops.linear(x, weight, out)
    return out


def norm(ops, x, residual):
    residual, out = residual.clone(), poisoned(ops, *residual.shape)
    ops.add_norm(x, residual, randn(3, residual.shape[1]).to(ops.device), 0.1, out)
    return [residual, out]


def family_ops(ops, width=584, head_size=96):
    """What Llama does not use: LayerNorm, a norm in place, norms of heads, GELU with a gate and without, a soft cap."""
    weight, bias = (randn(seed, width).to(ops.device) for seed in (3, 4))
    residual, normed, in_place = (
        activations(ops, 1, 5, width) + 2,
        poisoned(ops, 5, width),
        activations(ops, 2, 5, width),
    )
    ops.add_norm(activations(ops, 0, 5, width), residual, weight, 0.1, normed, bias)
    ops.add_norm(None, in_place, weight, 0.1, in_place)
    qkv = activations(ops, 5, 5, 7 * head_size)
    ops.head_norm(qkv, randn(6, 5, head_size).to(ops.device), 0.1)
    activated = [poisoned(ops, 5, width) for _ in range(3)]
    for parts, name, out in zip((1, 2, 1), ("gelu", "gelu", "gelu_erf"), activated, strict=True):
        ops.activate(activations(ops, 7, 5, parts * width) * 2, out, ACTIVATIONS[name])
    logits = (randn(8, 3, 1029) * torch.tensor([[0.1], [3], [1000]])).to(ops.device)
    ops.soft_cap(logits, 2)
    return [residual, normed, in_place, qkv, *activated, logits]


def gate(ops, gate_up):
    out = poisoned(ops, len(gate_up), gate_up.shape[1] // 2)
    ops.activate(gate_up, out)
    return out


def adapters(ops, rank, inputs, outputs):
    """Three slots: of that rank, empty, and of rank 3. Valid adapters lie on both sides, for a kernel that strays."""
    stack = ops.new_adapters(6, rank, inputs, outputs)
    stack.a.fill_(NAN)
    stack.b.fill_(NAN)
    for slot, own in enumerate([rank, rank, rank, rank, min(rank, 3), rank]):
        ops.fill_adapter(stack, slot, (weights(ops, slot, own, inputs), weights(ops, slot + 5, outputs, own)))
    ops.fill_adapter(stack, 3, None)
    return replace(stack, a=stack.a[2:5], b=stack.b[2:5], ranks=stack.ranks[2:5], slots=3)


def shrink(ops, rank, inputs, slots=SLOTS):
    stack = adapters(ops, rank, inputs, 8)
    out = torch.full((len(slots), stack.max_rank), SENTINEL, device=ops.device)
    ops.lora_shrink(activations(ops, 0, 300, inputs)[: len(slots)], stack, int32s(ops, slots), 0.5, out)
    return out


def lookup(ops, rank):
    stack, sequences = adapters(ops, rank, 51, 8), Sequences(ops, [1] * len(SLOTS))
    out = torch.full((len(SLOTS), stack.max_rank), SENTINEL, device=ops.device)
    sequences.buffer.sampled[0] = 50
    spans = [Span([~0 + 5 * row], 0, sequences.tables[row], 0, slot) for row, slot in enumerate(SLOTS)]
    ops.lora_lookup(sequences.buffer.load(spans), stack, out)
    return out


def expand(ops, rank, outputs, width, offset, add, slots=SLOTS, dtype=None):
    stack = adapters(ops, rank, 8, outputs)
    out = activations(ops, 2, 300, width)[: len(slots)].to(dtype)
    x = randn(0, 300, stack.max_rank)[: len(slots)].to(ops.device)
    ops.lora_expand(x, stack, int32s(ops, slots), offset, add, out)
    return out


def mixed_attention(ops, window=0, padding=0, cap=0, **shape):
    sequences = Sequences(ops, [70, 33, 1, 48, 20], **shape)
    sequences.write([(0, 0, 37), (1, 0, 32), (3, 0, 47)])
    return sequences.attend([(1, 32, 33), (0, 37, 70), (2, 0, 1), (4, 0, 20), (3, 47, 48)], window, padding, cap=cap)


def rope_and_kv(ops, **shape):
    sequences = Sequences(ops, [37, 20, 1], **shape)
    _, qkv = sequences.write([(0, 14, 37), (2, 0, 1), (1, 19, 20)], padding=2)
    return [qkv[:-2, : sequences.heads * sequences.layout.head_size], sequences.read()]


def check_round_trip(ops, **shape):
    sequences = Sequences(ops, [100], **shape)
    kv, size = sequences.kv, sequences.layout.block_size
    chunk = randn(0, *kv.layout.chunk_shape(3 * size)).to(ops.dtype)
    write_kv(ops, kv, [3, -1, 0], chunk)
    assert_same_bits(read_kv(ops, kv, [0, 3]), torch.cat([chunk[:, :, 2 * size :], chunk[:, :, :size]], 2))
    assert read_kv(ops, kv, [block for block in sequences.all_blocks if block not in (0, 3)]).isnan().all()


class OpsContract:
    # Matrices

    @pytest.mark.parametrize("rows", [1, 2, 5, 19, 70])
    @pytest.mark.parametrize(("outputs", "inputs", "bias"), [(200, 136, True), (64, 64, False)])
    def test_linear(self, ops, rows, outputs, inputs, bias):
        check(ops, lambda ops: linear(ops, activations(ops, 0, rows, inputs), matrix(ops, 1, outputs, inputs, bias)))

    def test_logits_keep_float32_precision(self, ops):
        def compute(ops):
            return linear(ops, activations(ops, 0, 3, 64), matrix(ops, 1, 104, 64), torch.float32)

        check(ops, compute, torch.float32)

    def test_a_row_of_linear_owes_nothing_to_its_batch(self, ops):
        x, weight = activations(ops, 0, 140, 264), matrix(ops, 1, 136, 264, bias=True)
        whole = linear(ops, x, weight)
        for start, end in [(0, 1), (139, 140), (3, 5), (7, 10), (20, 37), (61, 128)]:
            check_alike(ops, linear(ops, x[start:end], weight), whole[start:end])

    def test_a_matrix_is_filled_in_parts_from_any_address(self, ops):
        values, table = weights(ops, 0, 56, 72), ops.new_matrix(56, 72)
        for start, end in [(37, 56), (0, 5), (5, 37)]:
            ops.fill_matrix(table, start, unaligned(values[start:end]))
        sequences, out = Sequences(ops, [56]), poisoned(ops, 56, 72)
        ops.embed(sequences.buffer.load([Span(range(56), 0, sequences.tables[0], 0)]), table, out)
        assert torch.equal(out.float().cpu(), values.float())

    def test_embed_reads_the_tokens_that_the_last_step_drew(self, ops):
        sequences, out = Sequences(ops, [4]), poisoned(ops, 4, 64)
        sequences.buffer.sampled[:3] = int32s(ops, [9, NO_TOKEN, 31])
        batch = sequences.buffer.load([Span([~2, 5, ~0, ~1], 0, sequences.tables[0], 0)])
        ops.embed(batch, matrix(ops, 0, 40, 64), out, scale=4)
        assert torch.equal(out.float().cpu(), 4 * weights(ops, 0, 40, 64)[[31, 5, 9, 0]].float())

    # Quantized matrices

    @pytest.mark.parametrize("name", ENCODINGS)
    def test_a_quantized_product_is_that_of_the_decoded_weights_in_any_batch(self, ops, name):
        weight = quantized_matrix(ops, ENCODINGS[name], 1, 40, 328, bias=True, shuffled=name == "awq")
        x = eight_bit_activations(ops, 0, 35, weight)
        whole, expected = linear(ops, x, weight, torch.float32), x.double() @ weight.decode().double().T
        assert ((whole - weight.bias - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4
        for start, end in [(34, 35), (3, 5), (7, 10), (16, 27)]:
            check_alike(ops, linear(ops, x[start:end], weight, torch.float32), whole[start:end])

    @pytest.mark.parametrize("name", ENCODINGS)
    def test_a_quantized_table_is_filled_in_parts_and_looked_up_without_loss(self, ops, name):
        encoding, order = ENCODINGS[name], torch.arange(328).roll(5) if name == "awq" else None
        rows, table = random_rows(encoding, 0, 56, 328), ops.new_quantized(56, 328, encoding, order)
        for start, end in [(37, 56), (0, 5), (5, 37)]:
            ops.fill_quantized(table, start, rows._replace(data=unaligned(rows.data[start:end])))
        sequences, out = Sequences(ops, [56]), poisoned(ops, 56, 328)
        ops.embed(sequences.buffer.load([Span(range(56), 0, sequences.tables[0], 0)]), table, out)
        whole = (reference := ReferenceOps(ops.dtype)).new_quantized(56, 328, encoding, order)
        reference.fill_quantized(whole, 0, rows)
        assert torch.equal(out.cpu(), whole.decode().to(out.dtype))

    @pytest.mark.parametrize("rows", [2, 70])
    @pytest.mark.parametrize("dtype", [None, torch.float32], ids=["activations", "logits"])
    def test_plain_and_quantized_segments_write_only_their_own_columns(self, ops, rows, dtype):
        x, out = activations(ops, 0, rows, 64), poisoned(ops, rows, 80, dtype=dtype)
        for first, segment in [(40, matrix(ops, 1, 24, 64)), (8, matrix(ops, 2, 24, 64, format_name="q4_0"))]:
            ops.linear(x, segment, out, first)
            check_alike(ops, out[:, first : first + 24], linear(ops, x, segment, dtype))
        assert out.isnan().sum() == rows * 32

    # Rows

    @pytest.mark.parametrize("width", [64, 584])
    @pytest.mark.parametrize("add", [True, False])
    def test_add_norm(self, ops, width, add):
        check(ops, lambda ops: norm(ops, activations(ops, 0, 9, width) if add else None, activations(ops, 1, 9, width)))

    @pytest.mark.parametrize("width", [8, 520])
    def test_activate(self, ops, width):
        def compute(ops):
            gate_up = activations(ops, 0, 9, 2 * width)
            gate_up[0, :5] = torch.tensor([0, -96, 96, -1024, 1024])
            return gate(ops, gate_up)

        check(ops, compute)

    def test_a_row_of_a_norm_or_an_activation_owes_nothing_to_its_batch(self, ops):
        x, residual = activations(ops, 0, 21, 592), activations(ops, 1, 21, 592)
        check_alike(ops, norm(ops, x[13:14], residual[13:14])[1], norm(ops, x, residual)[1][13:14])
        check_alike(ops, gate(ops, x[13:14]), gate(ops, x)[13:14])

    def test_the_ops_of_other_families(self, ops):
        check(ops, family_ops)

    def test_keep_logit_rows(self, ops):
        sequences, x, out = Sequences(ops, [5, 3, 2]), activations(ops, 0, 10, 72), poisoned(ops, 3, 72)
        batch = sequences.buffer.load([sequences.span(0, 0, 5, 2), sequences.span(1, 0, 3, 0), sequences.span(2, 0, 2)])
        ops.keep_logit_rows(batch, x, out)
        assert_same_bits(out, x[[3, 4, 9]])

    # LoRA

    @pytest.mark.parametrize("rank", [8, 40])
    def test_lora_shrink_and_lookup(self, ops, rank):
        check(ops, lambda ops: [shrink(ops, rank, 136), lookup(ops, rank)], torch.float32)

    @pytest.mark.parametrize("add", [True, False])
    @pytest.mark.parametrize("offset", [0, 16, 56], ids=["first", "inside", "clipped"])
    def test_lora_expand(self, ops, offset, add):
        check(ops, lambda ops: expand(ops, 24, 40, 72, offset, add))

    def test_lora_expand_into_logits(self, ops):
        check(ops, lambda ops: expand(ops, 24, 1051, 1051, 0, True, dtype=torch.float32), torch.float32)

    def test_lora_over_the_runs_of_a_prefill(self, ops):
        def compute(ops, slots=PREFILL_SLOTS):
            return [shrink(ops, 24, 264, slots), expand(ops, 24, 264, 272, 16, True, slots)]

        check(ops, compute, ops.dtype)
        for few, many in zip(compute(ops, PREFILL_SLOTS[:3]), compute(ops), strict=True):
            check_alike(ops, few, many[:3])

    @pytest.mark.parametrize("add", [True, False])
    @pytest.mark.parametrize("slots", [SLOTS, PREFILL_SLOTS, [-2] * 260], ids=["decode", "prefill", "negative"])
    def test_lora_leaves_rows_without_an_adapter_untouched(self, ops, slots, add):
        without = [row for row, slot in enumerate(slots) if slot not in (0, 2)]
        assert (shrink(ops, 8, 64, slots)[without] == SENTINEL).all()
        assert (lookup(ops, 8)[[slot not in (0, 2) for slot in SLOTS]] == SENTINEL).all()
        assert_same_bits(expand(ops, 8, 40, 72, 16, add, slots)[without], activations(ops, 2, 300, 72)[without])

    # KV and attention

    @pytest.mark.parametrize(
        "shape",
        [{}, {"heads": 3, "kv_heads": 1, "head_size": 128, "block_size": 32}, {"rotated": 48}, {"rotated": 0}],
        ids=str,
    )
    def test_rope_writes_its_own_slots_and_padding_writes_none(self, ops, shape):
        check(ops, lambda ops: rope_and_kv(ops, **shape), ops.dtype)

    @pytest.mark.parametrize("shape", [{}, {"kv_heads": 1, "head_size": 128, "block_size": 32}], ids=str)
    def test_scatter_and_gather_are_lossless_and_skip_negative_blocks(self, ops, shape):
        check_round_trip(ops, **shape)

    @pytest.mark.parametrize(
        "case",
        [
            {},
            {"padding": 3},
            {"window": 1},
            {"window": 21},
            {"cap": 0.7},
            {"heads": 2},
            {"heads": 9, "kv_heads": 3},
            {"heads": 5, "kv_heads": 1, "head_size": 128, "block_size": 32},
        ],
        ids=str,
    )
    def test_attention_of_prefill_beside_decoding(self, ops, case):
        check(ops, lambda ops: mixed_attention(ops, **case), ops.dtype)

    @pytest.mark.parametrize("window", [0, 300])
    def test_attention_over_a_long_context(self, ops, window):
        def compute(ops):
            sequences = Sequences(ops, [600, 257], heads=3, kv_heads=1)
            sequences.write([(0, 0, 580), (1, 0, 256)])
            prefill = sequences.attend([(0, 580, 599)], window)
            return [prefill, sequences.attend([(0, 599, 600), (1, 256, 257)], window)]

        check(ops, compute, ops.dtype)

    @pytest.mark.parametrize("window", [0, 40])
    def test_a_row_of_attention_owes_nothing_to_chunks_batches_or_blocks(self, ops, window):
        def start(seed):
            sequences = Sequences(ops, [290, 9], heads=3, kv_heads=1, seed=seed)
            sequences.write([(0, 0, 230)])
            return sequences

        whole, sequences = start(0).attend([(0, 230, 290)], window), start(1)
        chunks = [sequences.attend([(0, first, end)], window) for first, end in [(230, 255), (255, 256), (256, 257)]]
        chunks.append(sequences.attend([(1, 0, 8), (0, 257, 288)], window)[8:])
        chunks.append(sequences.attend([(0, 288, 289), (1, 8, 9)], window, padding=2)[:1])
        chunks.append(sequences.attend([(0, 289, 290)], window))
        check_alike(ops, torch.cat(chunks), whole)

    def test_loaded_kv_serves_as_computed_kv_does(self, ops):
        source, target = Sequences(ops, [40], seed=0), Sequences(ops, [40], seed=1)
        source.write([(0, 0, 32)])
        write_kv(ops, target.kv, target.tables[0][:2], read_kv(ops, source.kv, source.tables[0][:2]))
        check_alike(ops, target.attend([(0, 32, 40)]), source.attend([(0, 32, 40)]))

    # Recorded steps

    def test_a_recording_serves_every_kind_of_step(self, ops):
        check(ops, lambda ops: Model(ops, LENGTHS).run(STEPS), ops.dtype)
        assert ops.pool.stats().live_blocks == 0

    def test_logits_owe_nothing_to_chunks_or_batches(self, ops):
        alone = Model(ops, LENGTHS, seed=1).run([[(own, 0, length, 1)] for own, length in enumerate(LENGTHS)])
        check_alike(ops, Model(ops, LENGTHS).run(STEPS)[-1], torch.cat(alone))

    # Sampling

    @pytest.mark.parametrize("vocab", [56, 5000])
    def test_log_softmax(self, ops, vocab):
        def compute(ops):
            logits = (randn(0, 5, vocab) * 8).to(ops.device)
            logits[1, ::2] = -math.inf
            logits[2] += 500
            alone = logits[3:4].clone()
            ops.log_softmax(logits)
            ops.log_softmax(alone)
            check_alike(ops, alone, logits[3:4])
            return logits

        check(ops, compute, torch.float32)

    def test_greedy_takes_the_first_of_the_best(self, ops):
        logits = randn(0, 4, 2056) - 20
        logits[0, 0] = logits[1, 2055] = logits[2, [700, 701, 1900]] = -3
        logits[3, :] = -math.inf
        logits[3, 1234] = -1e30
        assert sample(ops, logits, [{"temperature": 0, "top_k": 5, "top_p": 0.5}] * 4) == [0, 2055, 700, 1234]

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_a_broken_row_draws_no_token_and_spares_the_others(self, ops, temperature):
        logits = randn(0, 5, 1032)
        logits[0, 0] = logits[1, 1031] = NAN
        logits[2, 500] = math.inf
        logits[3] = -math.inf
        logits[4, 77] = 1000
        assert sample(ops, logits, [{"temperature": temperature}] * 5) == [*[NO_TOKEN] * 4, 77]

    @pytest.mark.parametrize(
        "setting",
        [
            {},
            {"temperature": 1e-30},
            {"temperature": 3, "top_k": 1},
            {"temperature": 3, "top_k": 40},
            {"temperature": 0.01, "top_k": 500},
            {"top_k": 1032},
            {"top_p": 1e-9},
            {"temperature": 2, "top_p": 0.9},
            {"temperature": 2, "min_p": 0.05},
            {"min_p": 1},
            {"temperature": 4, "top_k": 50, "top_p": 0.7, "min_p": 0.2},
        ],
        ids=str,
    )
    def test_draws_are_the_references(self, ops, setting):
        logits = randn(0, 12, 1032) * 3
        logits[::2] = logits[::2].round()  # ties, which a filter keeps or drops together
        logits[::3, ::5] = -math.inf
        rows = [setting | {"seed": (2**64 - 1) // (row + 1), "position": 1000 * row} for row in range(12)]
        assert sample(ops, logits, rows) == sample(oracle_for(ops), logits, rows)

    @pytest.mark.parametrize("varied", ["seed", "position"])
    def test_draws_follow_the_filtered_distribution(self, ops, varied):
        count, logits = 600, torch.tensor([0.02, 0.4, 0.03, 0.2, 0.01, 0.3, 0.04, 0.0]).log() * 2
        rows = [{"temperature": 2, "top_p": 0.85, varied: index} for index in range(count)]
        drawn = Counter(sample(ops, logits.repeat(count, 1), rows))
        expected = {1: count * 4 / 9, 3: count * 2 / 9, 5: count * 3 / 9}
        assert drawn.keys() == expected.keys()
        # The 99.9th percentile of chi-squared with two degrees of freedom.
        assert sum((drawn[token] - mean) ** 2 / mean for token, mean in expected.items()) < 13.8
