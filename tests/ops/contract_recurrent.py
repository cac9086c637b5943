"""What every back end must do for recurrent layers. Subclass `RecurrentContract` and give it an `ops` fixture.

One that also serves sizes that are no multiple of 8 or 16 subclasses `RaggedRecurrentContract` instead.
"""

from typing import get_args

import pytest
import torch

from asyncllm.ops.kernels import GateFunction
from asyncllm.ops.operands import KVLayout
from tests.ops.contract import assert_close, check, check_alike, oracle_for
from tests.ops.states import TABLES, ConvLayer, DeltaLayer, DeltaNet, Rows, States, read_pages, write_pages
from tests.ops.steps import NAN, activations, assert_same_bits, randn, read_kv, write_kv

LAYERS = {
    "conv": ConvLayer(4, 552, spare=8),
    "gated conv": ConvLayer(3, 72, is_gated=True, has_bias=True),
    "delta": DeltaLayer(2, 4, 32, 48, spare=8),
    "qwen's delta": DeltaLayer(1, 2, 128, 128, spare=4),
}
RAGGED_LAYERS = {
    "ragged conv": ConvLayer(8, 531, has_bias=True),
    "ragged gated conv": ConvLayer(2, 21, is_gated=True, spare=3),
    "ragged delta": DeltaLayer(2, 6, 19, 37, spare=1),
    "delta of many heads": DeltaLayer(17, 17, 3, 1),
    "delta of long keys": DeltaLayer(1, 1, 256, 17),
}
RAGGED_POOL = {"page_floats": 37, "offset": 109}
# Three prompts, of which one is shorter than any convolution's taps.
PROMPTS = [Rows(0, 0, 19, None, 0), Rows(1, 0, 1, None, 1), Rows(2, 0, 7, None, 2)]
# Decoding in place; prefill out of a snapshot, with copies at its first, a middle and its last row; a new prompt; and a
# fork from the same snapshot.
MIXED = [
    Rows(1, 1, 2, 1, 1),
    Rows(0, 19, 37, 0, 3, ((32, 5), (20, 4), (37, 6))),
    Rows(3, 0, 2, None, 7),
    Rows(4, 19, 20, 0, 8),
]
DECODING = [Rows(0, 37, 38, 3, 3), Rows(2, 7, 8, 2, 2), Rows(3, 2, 3, 7, 7)]
EVERY_STATE = range(TABLES)


def new_states(ops, layer, seed=0):
    return States(ops, layer, seed=seed, **(RAGGED_POOL if layer in RAGGED_LAYERS.values() else {}))


def check_steps(ops, compute):
    """`compute(ops)` returns outputs and states. A state is float32, whatever the activations are."""
    (outputs, states), expected = compute(ops), compute(oracle_for(ops))
    assert all(values.isfinite().all() for values in expected)
    assert_close(outputs, expected[0], ops.activation_dtype)
    assert_close(states, expected[1], torch.float32)


def every_kind_of_step(ops, layer):
    states = new_states(ops, layer)
    return torch.cat([states.run(step) for step in (PROMPTS, MIXED, DECODING)]), states.read(*EVERY_STATE)


def extreme_gates(ops, layer=LAYERS["delta"]):
    """Decays and strengths of 0 and of 1, softplus far beyond where its exponential overflows, and keys near 0."""
    states, heads = new_states(ops, layer), layer.value_heads
    x = states.inputs(step := [Rows(0, 0, 12, None, 0, tuple((2 * state, state) for state in range(1, 6)))])
    b, a, queries_and_keys = x[:, -2 * heads : -heads], x[:, -heads:], x[:, : 2 * layer.key_heads * layer.key_size]
    a[1], a[3], a[4], a[5], a[6] = -30000, 30000, 96, -96, 24
    b[2], b[4], b[6], b[7] = 30000, -30000, 96, -96
    queries_and_keys[8] = 0
    queries_and_keys[9] /= 4096  # so that the sum of squares is about as large as what is added to it
    return states.run(step, x=x), states.read(*range(6))


def gated(ops, function, width=72, gates=72, first=0, spare=0):
    x, values = activations(ops, 0, 5, width), 4 * activations(ops, 1, 5, first + gates + spare)
    values[0, first : first + 3] = torch.tensor([0, -96, 96])
    values[1, first : first + 3] = torch.tensor([-1024, 1024, -24])
    values[:, :first] = values[:, first + gates :] = NAN
    ops.gate(x, values, function, range(first, first + gates) if first or spare else None)
    return x


class RecurrentContract:
    @pytest.fixture(params=LAYERS)
    def layer(self, request):
        return LAYERS[request.param]

    def test_outputs_and_states_in_every_kind_of_step(self, ops, layer):
        check_steps(ops, lambda ops: every_kind_of_step(ops, layer))

    def test_a_step_writes_the_whole_stretch_of_its_targets_and_copies_and_nothing_else(self, ops, layer):
        """What it left unwritten would reach a store, and may be another tenant's."""
        states = new_states(ops, layer)
        states.run(PROMPTS)
        assert torch.equal(states.written(), states.mask(0, 1, 2))
        snapshot_and_bystander = states.read(0, 2)
        states.run(MIXED)
        assert torch.equal(states.written(), states.mask(*EVERY_STATE))
        assert_same_bits(states.read(0, 2), snapshot_and_bystander)

    @pytest.mark.parametrize("padding", [1, 9], ids=["a sequence each", "more rows than sequences"])
    def test_padding_touches_no_state(self, ops, layer, padding):
        """The step before leaves real entries in the descriptor, where those of the padding now go."""
        plain, padded = new_states(ops, layer), new_states(ops, layer)
        for states in (plain, padded):
            states.run([Rows(own, 0, 1, None, own, ((1, own + 4),)) for own in range(4)])
        others, step = padded.read(*range(1, 8)), [Rows(0, 1, 2, 0, 0)]
        check_alike(ops, padded.run(step, padding), plain.run(step))
        check_alike(ops, padded.read(0), plain.read(0))
        assert_same_bits(padded.read(*range(1, 8)), others)
        assert torch.equal(padded.written(), plain.written())

    def test_a_nan_stays_in_its_sequence_and_out_of_earlier_rows_and_copies(self, ops, layer):
        clean, broken = new_states(ops, layer), new_states(ops, layer)
        step = [Rows(0, 0, 3, None, 0), Rows(1, 0, 4, None, 1, ((2, 3),)), Rows(2, 0, 3, None, 2)]
        x, spared = broken.inputs(step), [0, 1, 2, 3, 4, 7, 8, 9]
        x[5:7] = NAN
        outputs = broken.run(step, x=x)
        assert outputs[5:7].isnan().all()
        check_alike(ops, outputs[spared], clean.run(step)[spared])
        check_alike(ops, broken.read(0, 2, 3), clean.read(0, 2, 3))

    def test_a_row_and_its_state_owe_nothing_to_where_steps_begin_or_to_the_batch(self, ops, layer):
        whole, length = new_states(ops, layer), TABLES
        outputs = whole.run([Rows(0, 0, length, None, 0, tuple((at, at) for at in range(1, length)))])
        expected = whole.read(*range(1, length), 0)
        states = new_states(ops, layer, seed=1)
        for at in range(length):
            step = [Rows(1, 0, 1 + at % 2, None, 1), Rows(0, at, at + 1, 0 if at else None, 0)]
            check_alike(ops, states.run(step[at % 3 == 0 :])[-1], outputs[at])
            check_alike(ops, states.read(0)[0], expected[at])
        for at in range(1, length):
            check_alike(ops, whole.run([Rows(0, at, length, at, 0)]), outputs[at:])
            check_alike(ops, whole.read(0)[0], expected[-1])

    def test_extreme_gates(self, ops):
        check_steps(ops, extreme_gates)

    def test_a_convolution_of_one_tap_has_no_state(self, ops):
        layer = ConvLayer(1, 72)
        check(ops, lambda ops: States(ops, layer).run(PROMPTS))
        (states := States(ops, layer)).run(PROMPTS)
        assert not states.written().any()

    @pytest.mark.parametrize("function", get_args(GateFunction))
    @pytest.mark.parametrize(
        "shape", [{}, {"first": 8, "spare": 16}, {"width": 576, "gates": 24, "first": 16}], ids=str
    )
    def test_gate(self, ops, function, shape):
        check(ops, lambda ops: gated(ops, function, **shape))

    def test_a_recording_with_states_serves_steps_of_any_size(self, ops):
        steps, layer = [PROMPTS, MIXED, DECODING, [Rows(0, 38, 39, 3, 3)]], LAYERS["delta"]
        check(ops, lambda ops: DeltaNet(ops, layer).run(steps))
        cut, whole = DeltaNet(ops, layer), DeltaNet(ops, layer, seed=1)
        check_alike(ops, cut.run(steps)[-1], whole.run([[Rows(0, 0, 39, None, 0, ((32, 1),))]])[0])
        check_alike(ops, cut.states.read(3, 5), whole.states.read(0, 1))
        assert torch.equal(cut.states.written(), cut.states.mask(*EVERY_STATE))
        assert ops.pool.stats().live_blocks == 0

    def test_pages_are_copied_without_loss_and_only_to_their_blocks(self, ops):
        """Any bits may be in a page, such as those of NaNs and of the smallest floats."""
        states, blocks = States(ops, LAYERS["gated conv"]), [7, 0, 18, 1]
        size = states.pool.page_floats
        pages = torch.randint(-(2**31), 2**31, (4, size), generator=torch.Generator().manual_seed(0)).int()
        write_pages(ops, states.pool, blocks, pages := pages.view(torch.float32))
        expected = torch.full(states.pool.data.shape, NAN)
        expected[blocks, :size] = pages
        assert_same_bits(states.pool.data, expected)
        assert_same_bits(read_pages(ops, states.pool, [1, 18, 7]), pages[[3, 2, 0]])

    def test_a_loaded_state_serves_as_a_computed_one_does(self, ops, layer):
        source, target = new_states(ops, layer), new_states(ops, layer, seed=1)
        source.run(PROMPTS)
        write_pages(ops, target.pool, target.tables[4], read_pages(ops, source.pool, source.tables[2]))
        check_alike(ops, target.run([Rows(2, 7, 10, 4, 5)]), source.run([Rows(2, 7, 10, 2, 2)]))

    @pytest.mark.parametrize("layers", [1, 3])
    def test_a_page_and_a_block_of_kv_share_memory_only_if_they_are_the_same_block(self, ops, layers):
        layout = KVLayout(layers, 2, 64, 16, ops.dtype)
        (kv,) = ops.new_shared_kv([layout], 5)
        pool = ops.as_states(kv, 16 * layout.token_bytes // 4)
        chunk, pages = randn(0, *layout.chunk_shape(32)).to(ops.dtype), randn(1, 3, pool.page_floats)
        write_pages(ops, pool, [4, 0, 2], pages)
        write_kv(ops, kv, [kv.spacing, 3 * kv.spacing], chunk)
        assert_same_bits(read_pages(ops, pool, [4, 0, 2]), pages)
        write_pages(ops, pool, [4, 0, 2], -pages)
        assert_same_bits(read_kv(ops, kv, [kv.spacing, 3 * kv.spacing]), chunk)
        assert len(pool.data) == 5


class RaggedRecurrentContract(RecurrentContract):
    @pytest.fixture(params=LAYERS | RAGGED_LAYERS)
    def layer(self, request):
        return (LAYERS | RAGGED_LAYERS)[request.param]

    @pytest.mark.parametrize("function", get_args(GateFunction))
    @pytest.mark.parametrize("width", [19, 57])
    def test_a_ragged_gate(self, ops, function, width):
        check(ops, lambda ops: gated(ops, function, width, gates=19, first=3, spare=1))
