"""The kernels' own source, run on the host through the back end's launch code."""

import pytest
import torch

from asyncllm.ops.operands import KVLayout
from asyncllm.ops.selftest.check import tolerance, worst_error
from asyncllm.ops.selftest.trials import OP_NAMES
from tests.ops.contract import OpsContract
from tests.ops.contract_attention import AttentionVariantsContract
from tests.ops.contract_experts import ExpertsContract
from tests.ops.steps import NAN, Sequences, assert_same_bits, write_kv


class TestContract(OpsContract, ExpertsContract, AttentionVariantsContract):
    @pytest.fixture
    def ops(self, make_ops):
        return make_ops()


class TestGroupedLora:
    @pytest.fixture
    def ops(self, make_ops):
        return make_ops(exact=False)

    test_results = OpsContract.test_lora_over_the_runs_of_a_prefill
    test_guards = OpsContract.test_lora_leaves_rows_without_an_adapter_untouched


@pytest.mark.parametrize("rows", [1, 40])
def test_attention_reads_nothing_from_before_the_window(make_ops, rows):
    sequences, part = Sequences(make_ops(), [100], heads=1, kv_heads=1), (0, 60, 60 + rows)
    sequences.write([(0, 0, 60)])
    expected = sequences.attend([part], window=21)
    write_kv(sequences.ops, sequences.kv, sequences.tables[0][:2], torch.tensor(NAN))
    sequences.tables[0][0] = 2**30
    assert_same_bits(sequences.attend([part], window=21), expected)


@pytest.mark.parametrize("name", ["add_norm", "linear", "rope_write_kv", "attention", "activate", "lora_expand"])
def test_the_check_at_start_passes_on_what_llama_lacks(make_ops, monkeypatch, name):
    monkeypatch.setattr("asyncllm.ops.selftest.check.BATCHES", [])
    ops = make_ops(exact=name == "linear")
    assert worst_error(ops, name, KVLayout(2, 1, 64, 16, ops.dtype), heads=1, beyond_llama=True) <= tolerance(ops)


@pytest.mark.parametrize("name", [name for name in OP_NAMES if name not in ("linear", "attention", "sample")])
def test_bfloat16(make_ops, name):
    ops = make_ops(torch.bfloat16)
    assert worst_error(ops, name, KVLayout(2, 2, 96, 16, ops.dtype), heads=4) <= tolerance(ops)
