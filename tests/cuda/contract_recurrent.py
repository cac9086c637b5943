"""What the common contracts leave out of a hybrid model's paths through the CUDA kernels. On the host, and on a GPU."""

from array import array
from contextlib import closing

import pytest
import torch

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.cuda.graphs import GraphProgram
from asyncllm.ops.cuda.recurrent import CONV_TILE_ROWS
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.program import EagerProgram
from asyncllm.ops.state_plan import StatePlan
from tests.ops.contract import check
from tests.ops.contract_recurrent import (
    EVERY_STATE,
    LAYERS,
    MIXED,
    PROMPTS,
    RAGGED_POOL,
    RecurrentContract,
    check_steps,
    gated,
)
from tests.ops.states import ConvLayer, DeltaLayer, DeltaNet, Rows, States, read_pages, write_pages
from tests.ops.steps import NAN, activations, assert_same_bits, matrix, poisoned, randn, read_kv, write_kv

# Rows of odd widths, the most taps, keys that leave threads idle, the longest keys, and a last panel that is half full.
EDGE_LAYERS = [ConvLayer(8, 24, is_gated=True, spare=3), DeltaLayer(1, 3, 8, 24, spare=1), DeltaLayer(1, 1, 256, 8)]


class CudaRecurrentContract(RecurrentContract):
    @pytest.mark.parametrize("layer", EDGE_LAYERS, ids=str)
    def test_where_pages_are_cut_changes_no_bit(self, ops, layer):
        """The pages end at any float; or are long, but leave the stretch unaligned; or allow 16-byte accesses."""

        def compute(ops, **pool):
            states = States(ops, layer, **pool)
            return torch.cat([states.run(step) for step in (PROMPTS, MIXED)]), states.read(*EVERY_STATE)

        check_steps(ops, lambda ops: compute(ops, **RAGGED_POOL))
        expected = compute(ops, **RAGGED_POOL)
        for offset in (3, 8):
            for pair in zip(compute(ops, page_floats=8192, offset=offset), expected, strict=True):
                assert_same_bits(*pair)

    @pytest.mark.parametrize("name", ["conv", "delta"])
    def test_a_long_prompt_may_overwrite_its_source(self, ops, name):
        """With its last row, or with a copy from an early or a late one. Each begins at another row of a tile."""
        step = [Rows(0, 19, 38, 0, 0), Rows(1, 1, 19, 1, 3, ((2, 1),)), Rows(2, 7, 32, 2, 4, ((24, 2),))]

        def compute(ops):
            (states := States(ops, LAYERS[name])).run(PROMPTS)
            return states.run(step, padding=2), states.read(*range(5))

        check_steps(ops, compute)

    def test_a_prompt_that_is_one_row_longer_than_a_tile_beside_decoding(self, ops):
        step = [Rows(0, 0, 1, None, 0), Rows(1, 0, CONV_TILE_ROWS + 1, None, 1), Rows(2, 0, 1, None, 2)]
        check(ops, lambda ops: States(ops, LAYERS["conv"]).run(step, padding=1))

    def test_a_padded_replay_that_moves_and_copies_states_equals_an_eager_step(self, ops):
        moving = [Rows(0, 19, 20, 0, 3, ((20, 4),)), Rows(3, 0, 1, None, 5), Rows(1, 1, 2, 1, 1, ((2, 6),))]

        def run(start):
            model = DeltaNet(ops, LAYERS["delta"])
            model.states.buffer.limits = model.states.buffer.limits._replace(sequences=4)
            with closing(start(ops.pool, ops.dtype, model.forward, model.states.buffer)) as program:
                assert not model.states.written().any()  # by the warm-up
                for step in (PROMPTS, moving):
                    program.run([model.states.span(rows, logit_rows=1) for rows in step])
                return model.kept[:3], model.states.pool.data

        replayed, eager = run(lambda *common: GraphProgram(ops.runtime, *common)), run(EagerProgram)
        assert not eager[0].isnan().any()
        for pair in zip(replayed, eager, strict=True):
            assert_same_bits(*pair)

    @pytest.mark.parametrize("shape", [{"first": 3, "spare": 2}, {"gates": 3, "first": 1, "spare": 1}], ids=str)
    def test_gates_may_begin_at_any_column(self, ops, shape):
        check(ops, lambda ops: gated(ops, "silu", **shape))

    @pytest.mark.parametrize("name", [PLAIN, "q4_0"])
    @pytest.mark.parametrize("rows", [3, 70])
    def test_a_fused_product_may_end_in_a_few_outputs(self, ops, name, rows):
        def compute(ops):
            x, out = activations(ops, 0, rows, 64), poisoned(ops, rows, 47)
            for first, outputs in [(43, 3), (40, 3), (0, 40)]:  # backwards, so that a write past the end shows
                ops.linear(x, matrix(ops, first, outputs, 64, format_name=name), out, first)
            return out

        check(ops, compute)

    @pytest.mark.parametrize("heads", [16, 48, 64])
    def test_the_norm_of_a_delta_rules_heads(self, ops, heads):
        def compute(ops):
            ops.head_norm(x := activations(ops, 0, 2, heads * 128), randn(1, heads, 128).to(ops.device), 1e-6)
            return x

        check(ops, compute)

    @pytest.mark.parametrize("head_size", [256, 64])
    def test_attention_among_blocks_that_have_held_states(self, ops, head_size):
        def compute(ops):
            pool = SharedPool(ops, head_size, blocks=5)
            # As 16-bit floats these are NaNs and infinities, in both types.
            halves = torch.tensor([-1, 0x7C00, 0x7F80, 0x7FFF], dtype=torch.int16).view(torch.float32)
            write_pages(ops, pool.states, range(5), halves.repeat(pool.states.page_floats // 2))
            return pool.attend([3, 1])

        assert compute(ops).isfinite().all()
        check(ops, compute, ops.dtype)

    def test_offsets_past_32_bits_in_a_shared_pool(self, ops, huge_pools):
        """The last blocks lie more than 2**32 elements of KV, and 2**31 floats, into the pool."""
        pool, layer, results = SharedPool(ops, 256, blocks=2**18 + 8), LAYERS["delta"], []
        net = DeltaNet(ops, layer)
        assert 2**18 * pool.states.data.stride(0) >= 2**31
        for first in (0, 2**18):
            attended, chunk = pool.attend([first, first + 1]), read_kv(ops, pool.kv, [first * pool.kv.spacing])
            write_kv(ops, pool.kv, [(first + 2) * pool.kv.spacing], chunk)
            assert_same_bits(pool.states.data[first + 2], pool.states.data[first])

            write_pages(ops, pool.states, [first + 3], randn(0, 1, pool.states.page_floats))
            plan = StatePlan(array("i", [first + 3]), array("i", [first + 3]))
            batch = pool.buffer.load([Span([0] * 2, 1, array("i", [first]), 0, state=plan)])
            convolved = net.conv.run(ops, batch, activations(ops, 0, 2, net.conv.inputs), pool.states, 0)
            mixed = layer.run(ops, batch, activations(ops, 1, 2, layer.inputs), pool.states, net.conv.floats)
            page = read_pages(ops, pool.states, [first + 3])
            assert_same_bits(page[0], pool.states.data[first + 3])
            results.append([attended, chunk, convolved, mixed, page])
            pool.states.data[first : first + 4] = NAN  # where an offset that wraps around would lead
        for near, far in zip(*results, strict=True):
            assert not near.isnan().any()
            assert_same_bits(far, near)


class SharedPool:
    """The KV of two attention layers, by block, and the same memory as pages of state."""

    def __init__(self, ops, head_size, blocks):
        self.ops, self.head_size = ops, head_size
        layout = KVLayout(2, 1, head_size, 16, ops.dtype)
        (self.kv,) = ops.new_shared_kv([layout], blocks)
        self.states = ops.as_states(self.kv, 16 * layout.token_bytes // 4)
        self.buffer = BatchBuffer(StepLimits(32, 1, 1, 32, 16), ops.device, ops.upload, [self.kv.spacing], 1)

    def attend(self, blocks):
        """A prompt that ends within its second block, and one more token. RoPE turns 64 elements of each head."""
        ops, table, rope, outputs = self.ops, array("i", blocks), randn(1, 32, 64).sin(), []
        for start, rows in [(0, 19), (19, 1)]:
            batch = self.buffer.load([Span([0] * rows, start, table, 0, state=StatePlan(None, table[:1]))])
            for layer in range(2):
                qkv = activations(ops, start + layer, rows, 4 * self.head_size)
                ops.rope_write_kv(batch, qkv, rope.to(ops.device), self.kv, layer)
            outputs.append(poisoned(ops, rows, 2 * self.head_size))
            ops.attention(batch, qkv, self.kv, 1, self.head_size**-0.5, 0, outputs[-1])
        return torch.cat(outputs)
