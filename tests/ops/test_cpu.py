import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from asyncllm.ops.batch import Span
from asyncllm.ops.cpu.abi import DTYPES
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.cpu.kernels import TILE_OUTPUTS, TILE_ROWS
from asyncllm.ops.cpu.library import supported_isas
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.host import usable_cores
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops import contract, contract_attention, contract_experts
from tests.ops.contract import LENGTHS, STEPS, OpsContract, check
from tests.ops.contract_attention import AttentionVariantsContract
from tests.ops.contract_experts import ExpertsContract, ModelWithExperts
from tests.ops.steps import (
    NAN,
    Model,
    Sequences,
    activations,
    assert_same_bits,
    matrix,
    poisoned,
    randn,
    read_kv,
    sample,
    write_kv,
)

ODD_HEADS = [
    {"heads": 7, "kv_heads": 1, "head_size": 2},
    {"heads": 4, "kv_heads": 2, "head_size": 34, "block_size": 48},
    {"heads": 3, "kv_heads": 3, "head_size": 80},
    {"heads": 200, "kv_heads": 1, "head_size": 6},
]
ODD_MODEL = {"hidden": 39, "mlp": 75, "vocab": 1043, "heads": 6, "head_size": 34}
FILTERS = [{"temperature": 0}, {}, {"top_k": 50}, {"top_p": 0.95}, {"top_k": 30000, "top_p": 0.5, "min_p": 1e-6}]


@pytest.fixture(params=DTYPES, ids=str)
def ops(request):
    with closing(CpuOps(request.param, threads=2)) as ops:
        yield ops


@pytest.fixture
def bf16():
    with closing(CpuOps(torch.bfloat16, threads=3)) as ops:
        yield ops


class TestContract(OpsContract, ExpertsContract, AttentionVariantsContract):
    pass


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 3), (47, 33), (209, 1301)])
def test_linear_of_any_shape_and_every_row_count(ops, outputs, inputs):
    def compute(ops):
        return contract.linear(ops, activations(ops, 0, 115, inputs), matrix(ops, 1, outputs, inputs, bias=True))

    check(ops, compute)
    whole, x, weight = compute(ops), activations(ops, 0, 115, inputs), matrix(ops, 1, outputs, inputs, bias=True)
    for rows in range(1, 20):
        assert_same_bits(contract.linear(ops, x[:rows], weight), whole[:rows])


@pytest.mark.parametrize("width", [1, 15, 17, 4099])
def test_rows_of_any_width(ops, width):
    check(ops, lambda ops: contract.norm(ops, activations(ops, 0, 5, width), activations(ops, 1, 5, width)))
    check(ops, lambda ops: contract.gate(ops, activations(ops, 0, 5, 2 * width)))
    check(ops, lambda ops: [contract.shrink(ops, 3, width), contract.expand(ops, width, 21, 30, 13, add=True)])


@pytest.mark.parametrize("shape", ODD_HEADS, ids=str)
def test_heads_of_any_even_size(ops, shape):
    check(ops, lambda ops: contract.rope_and_kv(ops, **shape), ops.dtype)
    check(ops, lambda ops: contract.mixed_attention(ops, window=40, **shape), ops.dtype)
    contract.check_round_trip(ops, **shape)


@pytest.mark.parametrize("window", [0, 3, 270])
def test_attention_is_float32_accurate_and_the_same_for_every_cut(window):
    def attend(ops, step):
        sequences = Sequences(ops, [530], heads=2, kv_heads=1, head_size=20)
        return torch.cat([sequences.attend([(0, at, min(at + step, 530))], window) for at in range(0, 530, step)])

    with closing(CpuOps(torch.float32, threads=2)) as ops:
        check(ops, lambda ops: attend(ops, 530))
        for step in (5, 19, 255):
            assert_same_bits(attend(ops, step), attend(ops, 530))


@pytest.mark.parametrize("window", [0, 4])
def test_a_broken_position_reaches_only_the_rows_that_see_it(bf16, window):
    expected = Sequences(bf16, [40], heads=2).attend([(0, 0, 40)], window)
    expected[20 : 20 + (window or 20)] = NAN
    sequences = Sequences(bf16, [40], heads=2)
    batch, qkv = sequences.load([(0, 0, 40)])
    qkv[20] = NAN
    bf16.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 1)
    torch.testing.assert_close(sequences.attend_written(batch, qkv, window), expected, rtol=0, atol=0, equal_nan=True)


def test_latent_attention_of_ragged_sizes(ops):
    check(ops, lambda ops: contract_attention.latent(ops, heads=3, size=38, rotary=6), ops.dtype)


@pytest.mark.parametrize("format_name", [PLAIN, "int8", "q4_k"])
def test_a_grouped_product_larger_than_a_tile_has_the_bits_of_plain_products(bf16, format_name):
    rows, matrices = TILE_ROWS + 3, contract_experts.stack(bf16, 0, 3, TILE_OUTPUTS + 21, 39, format_name, bias=True)
    x, choices = randn(0, rows, 39), contract_experts.skewed_choices(bf16, rows, 2, 3)
    expected = torch.stack([contract.linear(bf16, x, matrices[index]) for index in range(2)])
    actual = contract_experts.grouped(bf16, x, matrices, choices, 2 * rows)
    assert_same_bits(actual, expected[choices.flatten(), torch.arange(2 * rows) // 2])


def everything(ops, format_name=PLAIN):
    long = [[(0, 0, 300, 1), (1, 0, 2, 2)], [(0, 300, 301, 1)], [(1, 2, 3, 1), (0, 301, 310, 9)]]
    logits = torch.cat(ModelWithExperts(ops, [310, 3], format_name=format_name, **ODD_MODEL).run(long))
    tokens = sample(ops, logits, [FILTERS[row % len(FILTERS)] | {"seed": row} for row in range(len(logits))])
    logprobs = logits.clone()
    ops.log_softmax(logprobs)
    lora = [contract.shrink(ops, 5, 39), contract.expand(ops, 21, 40, 50, 3, add=True)]
    variants = [contract_attention.with_sinks(ops, head_size=34), contract_attention.latent(ops, size=38, rotary=6)]
    variants += [values.nan_to_num() for values in contract_attention.row_ops(ops, width=36, run=12)]
    variants += contract_experts.route(ops, randn(0, 9, 72), contract_experts.ROUTERS["grouped"])
    return torch.cat(
        [values.flatten().float() for values in (logits, torch.tensor(tokens), logprobs, *lora, *variants)]
    )


@pytest.mark.parametrize(("isa", "threads"), [("portable", 2), *((isa, n) for isa in supported_isas() for n in (1, 7))])
def test_neither_instruction_set_nor_threads_change_a_bit(ops, isa, threads):
    expected = everything(ops)
    assert expected.isfinite().all()
    with closing(CpuOps(ops.dtype, threads, isa)) as other:
        assert_same_bits(everything(other), expected)


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(dtype, isa):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every[:-1].double() + every[1:].double()).div(2).float()
    ties[-3:] = torch.tensor([65519.9, 65520, -1e30])
    near = [torch.nextafter(ties, torch.tensor(toward)) for toward in (-math.inf, math.inf)]
    values = torch.cat([every.float(), ties, *near, torch.zeros(3)]).view(-1, 256)
    with closing(CpuOps(dtype, 1, isa)) as ops:
        table = ops.new_matrix(len(every), 1)
        ops.fill_matrix(table, 0, every[:, None])
        widened = contract.linear(ops, torch.ones(1, 1), table)[0]
        sequences = Sequences(ops, [len(values)], heads=1, kv_heads=1, head_size=256)
        batch, qkv = sequences.load([(0, 0, len(values))])
        qkv[:, -256:] = values
        ops.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 0)
        rounded = read_kv(ops, sequences.kv, sequences.tables[0])[1, 0]
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("vocab", [1, 17, 49153])
@pytest.mark.parametrize("spread", [0, 0.1, 4])
def test_draws_from_any_vocabulary(bf16, vocab, spread):
    rows = [setting | {"seed": seed} for setting in FILTERS for seed in range(2)]
    logits = randn(0, len(rows), vocab) * spread
    assert sample(bf16, logits, rows) == sample(ReferenceOps(bf16.dtype), logits, rows)


def test_a_token_outside_the_vocabulary_spoils_only_its_row(bf16):
    sequences, out = Sequences(bf16, [2]), torch.zeros(2, 8)
    bf16.embed(sequences.buffer.load([Span([20, 19], 0, sequences.tables[0], 0)]), matrix(bf16, 0, 20, 8), out)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def test_a_replay_is_one_native_call_that_takes_no_memory(bf16, monkeypatch):
    model, runs, run = Model(bf16, LENGTHS), [], bf16.kernels.run
    monkeypatch.setattr(bf16.kernels, "run", lambda *arguments: runs.append(run(*arguments)))
    with closing(bf16.record(model.forward, model.buffer)) as program:
        stats = bf16.pool.stats()
        assert not runs
        program.run([model.span(0, 0, 5, 2)])
        assert (len(runs), bf16.pool.stats()) == (1, stats)
    assert model.logits[:2].isfinite().all()
    assert model.logits[2:].isnan().all()


def test_a_recording_refuses_an_op_that_its_replay_would_overrun(bf16):
    def forward(batch, scratch):
        bf16.activate(scratch.take(2, 8), scratch.take(2, 4))

    with pytest.raises(ValueError, match="recorded over 2 rows, but would be replayed over 14"):
        bf16.record(forward, Sequences(bf16, [10]).buffer)
    assert bf16.pool.stats().live_blocks == 0
    assert contract.gate(bf16, torch.zeros(1, 2)).item() == 0


def test_each_op_of_a_recording_follows_its_own_row_count_in_any_order(bf16):
    sequences = Sequences(bf16, [40])
    rows, logit_rows = sequences.limits.rows, sequences.limits.logit_rows
    x, kept, of_all, of_logit_rows = (torch.ones(count, 4) for count in (rows, logit_rows, rows, logit_rows))

    def forward(batch, scratch):
        bf16.over_logit_rows().soft_cap(of_logit_rows, 0.5)
        bf16.keep_logit_rows(batch, x * 2, kept)
        bf16.soft_cap(of_all, 0.5)

    with closing(bf16.record(forward, sequences.buffer)) as program:
        program.run([sequences.span(0, 0, 7, 3)])
    assert [int((one != 1).all(1).sum()) for one in (of_logit_rows, kept, of_all)] == [3, 3, 7]


def test_threads_that_share_a_back_end_keep_their_own_results(bf16):
    def repeat(seed):
        return [Model(bf16, LENGTHS, seed=seed).run(STEPS)[-1] for _ in range(10)]

    expected = repeat(0)[0]
    with ThreadPoolExecutor(3) as executor:
        for results in executor.map(repeat, range(3)):
            assert_same_bits(torch.stack(results), expected.expand(10, -1, -1))


def test_kv_copies_do_not_wait_for_a_step(bf16):
    kv = bf16.new_kv(KVLayout(1, 1, 16, 16, bf16.dtype), 2)
    chunk = randn(0, *kv.layout.chunk_shape(16)).to(bf16.dtype)
    with ThreadPoolExecutor(1) as executor, bf16.kernels._lock:
        executor.submit(write_kv, bf16, kv, [1], chunk).result(30)
        assert_same_bits(executor.submit(read_kv, bf16, kv, [1]).result(30), chunk)


def test_kv_is_touched_only_as_it_is_used(bf16):
    layout, before = KVLayout(30, 3, 64, 16, bf16.dtype), psutil.Process().memory_info().rss
    kv = bf16.new_kv(layout, 2**30 // (16 * layout.token_bytes))
    write_kv(bf16, kv, [0, 1, 2], torch.tensor(1))
    assert psutil.Process().memory_info().rss - before < 32 * 2**20


def test_close_joins_the_workers():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    ops = CpuOps(torch.float32, threads=4)
    workers = threads() - before
    assert len(workers) == 3
    ops.close()
    ops.close()
    # The kernel may list a thread for a moment after it has been joined.
    assert any(not workers & threads() for _ in range(10_000))


def test_bad_arguments_never_reach_the_kernels(bf16):
    weight, kv = matrix(bf16, 0, 4, 8), bf16.new_kv(KVLayout(1, 1, 16, 16, bf16.dtype), 2)
    with pytest.raises(ValueError, match=r"\[2, 4\], not torch.float32 of \[1, 4\]"):
        bf16.linear(torch.zeros(2, 8), weight, poisoned(bf16, 1, 4))
    with pytest.raises(ValueError, match=r"\[2, 7\], not torch.float32 of \[2, 6\]"):
        bf16.linear(torch.zeros(2, 8), weight, poisoned(bf16, 2, 6), first_column=3)
    with pytest.raises(ValueError, match="can't start at -1"):
        bf16.linear(torch.zeros(2, 8), weight, poisoned(bf16, 2, 6), first_column=-1)
    with pytest.raises(TypeError, match=r"logits is declared as float\*, and can't hold torch.float16"):
        bf16.log_softmax(torch.zeros(2, 8, dtype=torch.float16))
    with pytest.raises(ValueError, match="contiguous"):
        bf16.linear(torch.zeros(8, 2).T, weight, poisoned(bf16, 2, 4))
    with pytest.raises(ValueError, match="2 rows from row 3 don't fit a matrix of 4"):
        bf16.fill_matrix(weight, 3, torch.zeros(2, 8, dtype=bf16.dtype))
    for block in (2, -1):
        with pytest.raises(IndexError, match=f"block {block} is outside a pool of 2"):
            read_kv(bf16, kv, [block])
    with pytest.raises(UnsupportedError, match="multiple of 16, not 24"):
        bf16.new_kv(kv.layout._replace(block_size=24), 1)
    with pytest.raises(ValueError, match="portable on this CPU, not 'mmx'"):
        CpuOps(torch.float32, isa="mmx")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "1600000 100000"}, 8),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for path, text in (paths | {"proc/self/cgroup": f"4:memory:/m\n{membership}"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_threads_can_be_set_by_hand(monkeypatch):
    monkeypatch.setenv("ASYNCLLM_NUM_THREADS", "5")
    assert usable_cores() == 5
    for bad in ("0", "two"):
        monkeypatch.setenv("ASYNCLLM_NUM_THREADS", bad)
        with pytest.raises(UnsupportedError, match=f"must be a positive integer, not '{bad}'"):
            usable_cores()
