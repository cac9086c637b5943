"""8-bit KV on the host runtime: the kernels, the check at start, and whole models."""

import logging
import shutil

import pytest
import torch

from asyncllm.ops.cuda import attention, backend
from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.selftest import check
from asyncllm.ops.selftest.trials import KV_OP_NAMES
from tests.cuda.contract_scaled_kv import CudaScaledKVContract, each_dtype
from tests.cuda.host import HostRuntime
from tests.ops.contract import check as compare
from tests.ops.contract_scaled_kv import ScaledKVContract
from tests.ops.steps import Sequences


class TestContract(ScaledKVContract, CudaScaledKVContract):
    @pytest.fixture
    def ops(self, make_ops):
        return make_ops()

    @pytest.fixture
    def kv_dtype(self):
        """The interpreter is slow, and the dtypes differ only in their codes, which have tests of their own."""
        return torch.float8_e4m3fn

    # Blocks and tiles are cut as they are for 16 bits.
    test_scaled_kv_with_larger_heads_and_blocks = None


@pytest.fixture
def few_trials(monkeypatch):
    monkeypatch.setattr(check, "BATCHES", [[(3, 2)]])
    monkeypatch.setattr(backend, "COMMON_OP_NAMES", KV_OP_NAMES[:3])


@each_dtype
@pytest.mark.usefixtures("few_trials")
def test_the_check_at_start_passes(make_ops, kv_dtype):
    assert list(check.failing_ops(make_ops(), KVLayout(1, 1, 64, 16, kv_dtype), 2, names=KV_OP_NAMES[:4])) == []


@pytest.mark.usefixtures("few_trials")
def test_wrong_kernels_for_8_bits_are_replaced_by_the_reference(make_ops, tmp_path, monkeypatch, caplog):
    source = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels") / "scaled_kv.cu"
    source.write_text(source.read_text().replace("distance ? -own : own", "distance ? own : -own"))
    monkeypatch.setattr(attention, "turn", lambda x, _: x)
    layout = KVLayout(1, 1, 64, 16, torch.int8)
    with pytest.raises(UnsupportedError, match=r"rope_write_kv failed its check.*--exact"):
        make_ops(runtime=HostRuntime(source.parent)).prepare(layout, heads=1)

    def attend(ops):
        return Sequences(ops, [3], 1, 1, kv_dtype=torch.int8).attend([(0, 0, 3)])

    ops = make_ops(runtime=HostRuntime(source.parent), exact=False)
    sequences = Sequences(ops, [3], 1, 1, kv_dtype=torch.int8)
    with caplog.at_level(logging.WARNING):
        ops.prepare(layout, heads=1)
        ops.record(lambda *_: sequences.attend([(0, 0, 3)]), sequences.buffer)
    assert ops.replaced_kernels == ["rope_write_kv", "attention"]
    assert "attention failed its check (relative error" in caplog.text
    compare(ops, attend, ops.dtype)
