"""The host run of the kernels again, under AddressSanitizer and with the pool bypassed, so that overruns show."""

from asyncllm.ops.pool import BYPASS_VARIABLE
from tests.cuda.sanitized import run_python

PLANTED_FAULT = """
import torch
from asyncllm.ops.cuda.backend import CudaOps
from tests.cuda.host import HostRuntime

ops = CudaOps(HostRuntime(), torch.float16)
one_row_short = ops.pool.get(3 * 128 * 2).view(torch.float16, 3, 128)
ops.activate(one_row_short, torch.empty(4, 64, dtype=torch.float16))
"""


def run_sanitized(*arguments):
    # CPython frees little at exit, and the kernels allocate nothing: leaks are not this lane's subject.
    options = {"ASAN_OPTIONS": "detect_leaks=0", BYPASS_VARIABLE: "1"}
    return run_python("address,undefined", "libasan.so", options, *arguments)


def test_the_lane_catches_a_planted_overrun():
    result = run_sanitized("-c", PLANTED_FAULT)
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr
    assert "activate" in result.stderr


def test_the_kernels_are_clean():
    # The tests of invariance and of distributions repeat the same launches many times.
    left_out = ["owe", "in_any", "whether", "distribution", "quantized"]
    # Graphs need the pool, and the other two spend their time in Triton's interpreter.
    left_out += ["padded_replay", "recording_with_states", "held_states"]
    chosen = ["tests/cuda/test_kernels.py", "-k", f"not ({' or '.join(left_out)})"]
    result = run_sanitized("-m", "pytest", "-q", "-s", "-x", *chosen)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_kernels_for_quantized_weights_are_clean():
    # These have each size of plane between them, and factors for a half group, a group and several.
    chosen = ["tests/cuda/test_quantized.py", "-k", "every_tile and (q3_k or q4_k or q6_k or gptq8)"]
    result = run_sanitized("-m", "pytest", "-q", "-s", "-x", *chosen)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_kernels_for_8_bit_kv_are_clean():
    chosen = ["tests/cuda/test_scaled_kv.py", "-k", "those_of_the_reference or share_a_pool"]
    result = run_sanitized("-m", "pytest", "-q", "-s", "-x", *chosen)
    assert result.returncode == 0, result.stdout + result.stderr
