"""The .cu kernels on the host under ThreadSanitizer, which shows a race within a block even if no result changes."""

import shutil

from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER
from tests.cuda.sanitized import run_python

# Every kernel, in blocks of several warps. The first argument is the kernels' folder.
EVERY_KERNEL = """
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from asyncllm.ops.cuda.backend import CudaOps
from asyncllm.ops.cuda.quantized import TILES
from tests.cuda.host import HostRuntime, kernel_names
from tests.ops import contract, contract_attention, contract_experts
from tests.ops.contract_recurrent import LAYERS, MIXED, PROMPTS
from tests.ops.encodings import ENCODINGS, quantized_matrix
from tests.ops.states import States, read_pages, write_pages
from tests.ops.steps import Sequences, activations, sample, poisoned, randn

folder = Path(sys.argv[1])
ops = CudaOps(HostRuntime(folder), torch.float16, exact=True)
with patch.object(ops.runtime, "launch", wraps=ops.runtime.launch) as launch:
    ops.log_softmax(randn(0, 2, 1100))
    sample(ops, randn(0, 3, 1100), [{"temperature": 0}, {}, {"top_k": 40, "top_p": 0.9, "min_p": 0.001}])
    contract.family_ops(ops)
    contract.shrink(ops, 8, 136)
    contract.lookup(ops, 8)
    contract.expand(ops, 8, 40, 72, 16, add=True)
    contract.rope_and_kv(ops)
    Sequences(ops, [2], kv_dtype=torch.int8).write([(0, 0, 2)])
    contract_attention.row_ops(ops)
    for router in contract_experts.ROUTERS.values():
        contract_experts.route(ops, randn(0, 1, 72), router)
    contract_experts.added(ops, 2, 3, 584, add=True)
    contract_experts.slots_by_choice(ops, None)
    sequences = Sequences(ops, [5])
    batch = sequences.buffer.load([sequences.span(0, 0, 5, 2)])
    ops.keep_logit_rows(batch, activations(ops, 0, 5, 584), poisoned(ops, 2, 584))
    weight = quantized_matrix(ops, ENCODINGS["q4_k"], 0, 40, 584, shuffled=True)
    ops.embed(batch, weight, poisoned(ops, 5, 584))
    for rows in (1, *(most + 1 for most in list(TILES)[:-1])):
        contract.linear(ops, activations(ops, 0, rows, 584), weight)
    matrices = contract_experts.stack(ops, 0, 3, 16, 64, "q4_k")
    for rows in (20, 70):
        choices = contract_experts.skewed_choices(ops, rows, 2, 3)
        contract_experts.grouped(ops, activations(ops, 0, rows, 64), matrices, choices, 2 * rows)
    for name in ("conv", "delta"):
        states = States(ops, LAYERS[name])
        states.run(PROMPTS)
        states.run(MIXED)
    write_pages(ops, states.pool, [1, 0], read_pages(ops, states.pool, [2, 3]))
kernels = {name for file in folder.glob("*.cu") for name in kernel_names(file)}
assert kernels == {call.args[0].split(".")[1] for call in launch.call_args_list}
"""


def run_every_kernel(folder):
    # The sanitizer can't see how OpenMP's threads wait for each other, so PyTorch gets none.
    options = {"TSAN_OPTIONS": "halt_on_error=1", "OMP_NUM_THREADS": "1"}
    return run_python("thread", "libtsan.so", options, "-c", EVERY_KERNEL, folder)


def test_the_lane_catches_a_missing_barrier(tmp_path):
    header = shutil.copytree(KERNEL_FOLDER, tmp_path / "kernels") / "common.cuh"
    header.write_text(header.read_text().replace("__syncthreads();", "", 1))
    result = run_every_kernel(header.parent)
    assert result.returncode != 0
    assert "data race" in result.stderr
    assert "block_reduce" in result.stderr


def test_the_kernels_are_clean():
    result = run_every_kernel(KERNEL_FOLDER)
    assert result.returncode == 0, result.stderr
