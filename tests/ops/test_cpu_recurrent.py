"""The CPU's recurrent ops. They take float32 alone, so one type of weights is enough."""

from contextlib import closing

import pytest
import torch

from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.library import supported_isas
from asyncllm.ops.operands import StatePool
from tests.ops import contract_recurrent
from tests.ops.contract_recurrent import LAYERS, MIXED, PROMPTS, RAGGED_LAYERS, RaggedRecurrentContract
from tests.ops.states import LONGEST, ConvLayer, DeltaLayer, DeltaNet, Rows, States, read_pages, write_pages
from tests.ops.steps import NAN, Sequences, assert_same_bits

CONV, DELTA, STEP = ConvLayer(3, 8, is_gated=True, has_bias=True), DeltaLayer(2, 4, 4, 8), [Rows(0, 0, 2, None, 0)]


@pytest.fixture(scope="module")
def ops():
    with closing(CpuOps(torch.bfloat16, threads=2)) as ops:
        yield ops


class TestContract(RaggedRecurrentContract):
    pass


def everything(ops):
    results = [*contract_recurrent.extreme_gates(ops), *DeltaNet(ops, DeltaLayer(1, 3, 5, 37)).run([PROMPTS, MIXED])]
    for layer in (LAYERS | RAGGED_LAYERS).values():
        results += contract_recurrent.every_kind_of_step(ops, layer)
    results += [contract_recurrent.gated(ops, function, 57, 19, first=3) for function in ("sigmoid", "silu")]
    return torch.cat([values.flatten() for values in results])


def test_neither_instruction_set_nor_threads_change_a_bit(ops):
    expected = everything(ops)
    assert expected.isfinite().all()
    for isa, threads in [(supported_isas()[0], 1), *((isa, 7) for isa in supported_isas())]:
        with closing(CpuOps(ops.dtype, threads, isa)) as other:
            assert_same_bits(everything(other), expected)


@pytest.mark.parametrize(
    ("columns", "value"),
    [(slice(16, 32), 0), (slice(32, 48), 0), (slice(48, 49), -86)],
    ids=["no keys", "no values", "no strength"],
)
def test_a_state_that_only_decays_stays_above_the_slow_subnormal_floats(ops, columns, value):
    states = States(ops, DeltaLayer(1, 1, 16, 16))
    states.run([Rows(0, 0, 4, None, 0)])
    x = states.inputs(step := [Rows(0, 4, LONGEST, 0, 0)])
    x[:, columns], x[:, -1] = value, 4
    for _ in range(16):
        states.run(step, x=x)
        assert states.read(0).abs().min() > 2**-100
    assert states.read(0).abs().max() < 2**-50


def test_what_a_state_left_in_a_block_does_not_reach_attention(ops):
    """Heads of 34 are padded in the cache, and copies of KV write no padding."""
    clean, reused = (Sequences(ops, [21], head_size=34) for _ in range(2))
    reused.kv.data.fill_(NAN)
    for parts in ([(0, 0, 20)], [(0, 20, 21)]):
        expected = clean.attend(parts)
        assert expected.isfinite().all()
        assert_same_bits(reused.attend(parts), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(2, 23)}, r"\[2, 24\], not torch.float32 of \[2, 23\]"),
        ({"x": torch.zeros(1, 24)}, r"\[2, 24\], not torch.float32 of \[1, 24\]"),
        ({"out": torch.zeros(2, 9)}, r"\[2, 8\], not torch.float32 of \[2, 9\]"),
        ({"bias": torch.zeros(7)}, r"\[8\], not torch.float32 of \[7\]"),
        ({"weights": torch.zeros(9, 8)}, "1 to 8 taps, not 9"),
        ({"weights": torch.zeros(0, 8)}, "1 to 8 taps, not 0"),
        ({"offset": -1}, "16 floats from -1 on don't fit the batch's states of 480"),
        ({"offset": 465}, "16 floats from 465 on don't fit the batch's states of 480"),
        ({"states": StatePool(torch.zeros(10, 479), 480)}, r"\[10, 480\], not torch.float32 of \[10, 479\]"),
    ],
)
def test_a_bad_convolution_never_reaches_the_kernel(ops, monkeypatch, changes, message):
    states, convolution = States(ops, CONV, offset=464), CONV.operand(ops)
    arguments = {"x": torch.zeros(2, 24), "states": states.pool, "offset": 464, "out": torch.zeros(2, 8)}
    batch = states.buffer.load([*map(states.span, STEP)])
    ops.short_conv(batch, convolution=convolution, **arguments)
    monkeypatch.setattr(ops.kernels, "run", lambda *_: pytest.fail("the kernel ran"))
    with pytest.raises(ValueError, match=message):
        ops.short_conv(batch, **changed(arguments, "convolution", convolution, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qkv": torch.zeros(2, 49)}, r"\[2, 48\], not torch.float32 of \[2, 49\]"),
        ({"gates": torch.zeros(2, 7)}, r"\[2, 8\], not torch.float32 of \[2, 7\]"),
        ({"out": torch.zeros(1, 32)}, r"\[2, 32\], not torch.float32 of \[1, 32\]"),
        ({"time_bias": torch.zeros(3)}, r"\[4\], not torch.float32 of \[3\]"),
        ({"rates": torch.zeros(4, 0)}, r"\[4\], not torch.float32 of \[4, 0\]"),
        ({"key_size": 257}, "1 to 256 elements, not 257"),
        ({"key_heads": 3}, "4 value heads can't share 3 key heads"),
        ({"key_heads": 0}, "4 value heads can't share 0 key heads"),
        ({"offset": 225}, "256 floats from 225 on don't fit the batch's states of 480"),
    ],
)
def test_a_bad_delta_rule_never_reaches_the_kernel(ops, monkeypatch, changes, message):
    states, rule = States(ops, DELTA, offset=224), DELTA.operand(ops)
    arguments = {"qkv": torch.zeros(2, 48), "gates": torch.zeros(2, 8), "offset": 224, "out": torch.zeros(2, 32)}
    batch = states.buffer.load([*map(states.span, STEP)])
    ops.gated_delta(batch, rule=rule, states=states.pool, **arguments)
    monkeypatch.setattr(ops.kernels, "run", lambda *_: pytest.fail("the kernel ran"))
    with pytest.raises(ValueError, match=message):
        ops.gated_delta(batch, states=states.pool, **changed(arguments, "rule", rule, changes))


def changed(arguments, name, operand, changes):
    """The arguments, with the operand under that name. `changes` are to either."""
    own = {field: value for field, value in changes.items() if field in operand._fields}
    return {key: changes.get(key, value) for key, value in arguments.items()} | {name: operand._replace(**own)}


def test_a_batch_without_states_is_refused(ops):
    batch, _ = Sequences(ops, [2]).load([(0, 0, 2)])
    with pytest.raises(ValueError, match="don't fit the batch's states of 0"):
        CONV.run(ops, batch, torch.zeros(2, 24), States(ops, CONV).pool, 0)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (range(3, 7), r"\[2, 7\], not torch.float32 of \[2, 6\]"),
        (range(-1, 3), "can't start at -1"),
        (range(3), r"\[2, 6\], not torch.float32 of \[2, 8\]"),
        (range(0, 4, 2), "consecutive columns"),
        (range(0), "consecutive columns"),
    ],
)
def test_bad_columns_of_gates_never_reach_the_kernel(ops, columns, message):
    with pytest.raises(ValueError, match=message):
        ops.gate(torch.zeros(2, 8), torch.zeros(2, 6), "silu", columns)


def test_a_bad_copy_of_pages_writes_nothing(ops):
    states = States(ops, CONV)
    for block in (-1, 10):
        with pytest.raises(IndexError, match=f"block {block} is outside a pool of 10"):
            write_pages(ops, states.pool, [0, block], torch.tensor(1))
        with pytest.raises(IndexError, match=f"block {block} is outside a pool of 10"):
            read_pages(ops, states.pool, [block])
    with pytest.raises(ValueError, match=r"\[2, 480\], not torch.float32 of \[2, 1\]"):
        ops.scatter_pages(states.pool, [0, 1], torch.zeros(2, 1))
    assert not states.written().any()
