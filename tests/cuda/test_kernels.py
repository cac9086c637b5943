"""The kernels' own source, run on the host through the back end's launch code."""

import pytest
import torch

from asyncllm.ops.operands import KVLayout
from asyncllm.ops.selftest.check import tolerance, worst_error
from asyncllm.ops.selftest.trials import OP_NAMES
from tests.cuda.contract import CudaContract, lora_in_no_order
from tests.cuda.contract_recurrent import CudaRecurrentContract
from tests.ops.contract import OpsContract, check
from tests.ops.contract_attention import AttentionVariantsContract
from tests.ops.contract_experts import ExpertsContract


@pytest.mark.usefixtures("no_checks")
class TestContract(OpsContract, ExpertsContract, AttentionVariantsContract, CudaContract, CudaRecurrentContract):
    @pytest.fixture
    def ops(self, make_ops):
        return make_ops()


class TestGroupedLora:
    @pytest.fixture
    def ops(self, make_ops):
        return make_ops(exact=False)

    test_results = OpsContract.test_lora_over_the_runs_of_a_prefill
    test_guards = OpsContract.test_lora_leaves_rows_without_an_adapter_untouched

    def test_slots_in_no_order(self, ops):
        check(ops, lora_in_no_order, ops.dtype)

    def test_choices_are_not_grouped(self, ops, monkeypatch):
        monkeypatch.setattr(ops.runtime, "launch_triton", None)
        lora_in_no_order(ops.over_choices(3))


@pytest.mark.parametrize(
    "name", ["add_norm", "head_norm", "linear", "rope_write_kv", "attention", "activate", "lora_expand", "route"]
)
def test_the_check_at_start_passes_on_what_llama_lacks(make_ops, monkeypatch, name):
    monkeypatch.setattr("asyncllm.ops.selftest.check.BATCHES", [])
    ops = make_ops(exact=name == "linear")
    assert worst_error(ops, name, KVLayout(2, 1, 64, 16, ops.dtype), heads=1, beyond_llama=True) <= tolerance(ops)


@pytest.mark.parametrize("name", [name for name in OP_NAMES if not name.endswith(("linear", "attention", "sample"))])
def test_bfloat16(make_ops, name):
    ops = make_ops(torch.bfloat16)
    assert worst_error(ops, name, KVLayout(2, 2, 96, 16, ops.dtype), heads=4) <= tolerance(ops)
