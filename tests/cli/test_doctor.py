"""`asyncllm doctor` on the CPU kernels."""

import re

import pytest
from typer.testing import CliRunner

from asyncllm.cli.main import app
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.selftest.encodings import COMMON_ENCODINGS, ENCODINGS


@pytest.fixture(autouse=True)
def _few_trials(monkeypatch):
    monkeypatch.setattr("asyncllm.ops.selftest.check.OP_NAMES", ["linear"])
    monkeypatch.setattr("asyncllm.ops.selftest.check.QUANTIZED_ROWS", [3])
    monkeypatch.setattr("asyncllm.ops.selftest.check.QUANTIZED_WIDTH", 264)


def verdicts(exit_code):
    result = CliRunner().invoke(app, ["doctor", "--device", "cpu", "--no-timing"])
    assert result.exit_code == exit_code, result.output
    return dict(re.findall(r"^linear, (\w+) +(.*)$", result.output, re.MULTILINE))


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
