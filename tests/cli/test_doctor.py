"""`asyncllm doctor` on the CPU kernels."""

import re

import pytest
import torch
from typer.testing import CliRunner

from asyncllm.cli.main import app
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.selftest.encodings import COMMON_ENCODINGS, ENCODINGS


@pytest.fixture(autouse=True)
def _few_trials(monkeypatch):
    monkeypatch.setattr("asyncllm.ops.selftest.check.OP_NAMES", ["linear"])
    monkeypatch.setattr("asyncllm.ops.selftest.check.QUANTIZED_ROWS", [3])
    monkeypatch.setattr("asyncllm.ops.selftest.check.QUANTIZED_WIDTH", 264)


def verdicts(exit_code, op="linear"):
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu", "--no-timing"])
    assert result.exit_code == exit_code, result.output
    return dict(re.findall(rf"^{op}, (\w+) +(.*)$", result.output, re.MULTILINE))


def test_each_common_encoding_is_checked():
    assert verdicts(0) == dict.fromkeys(COMMON_ENCODINGS, "ok")


def test_a_product_that_is_a_little_off_for_one_encoding_fails(monkeypatch):
    right = CpuOps.linear

    def linear(ops, x, matrix, out):
        right(ops, x, matrix, out)
        out *= 1.05 if getattr(matrix.format, "encoding", None) == ENCODINGS["q6_k"] else 1

    monkeypatch.setattr(CpuOps, "linear", linear)
    failed = {name: verdict for name, verdict in verdicts(1).items() if verdict != "ok"}
    assert list(failed) == ["q6_k"]
    assert failed["q6_k"].startswith("FAILED: linear: relative error")


def test_attention_that_is_a_little_off_for_one_type_of_kv_fails(monkeypatch):
    right = CpuOps.attention

    def attention(ops, batch, qkv, kv, layer, scale, *rest, **named):
        right(ops, batch, qkv, kv, layer, scale * (1.2 if kv.layout.dtype == torch.int8 else 1), *rest, **named)

    monkeypatch.setattr(CpuOps, "attention", attention)
    found = verdicts(1, "attention")
    assert found["fp8"] == "ok"
    assert found["int8"].startswith("FAILED: attention: relative error")
