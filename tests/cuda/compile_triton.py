"""Compiles, for one GPU that isn't here, every Triton kernel that the back end would launch on it.

It is a script because Triton chooses between compiler and interpreter once, when it is imported.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from asyncllm.ops.cuda.backend import CudaOps
from asyncllm.ops.cuda.matmul import row_counts_of_every_tile
from asyncllm.ops.formats.plain import PlainRows
from asyncllm.ops.operands import Matrix
from tests.cuda.host import HostRuntime
from tests.ops.contract import PREFILL_SLOTS, expand, shrink
from tests.ops.steps import Sequences

# The most shared memory that a block may have. sm_80 code is also held to the least of its family (sm_86).
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}


class AbsentGpu(HostRuntime):
    """Stands in for our runtime and for Triton's driver."""

    multiprocessors = 132

    def __init__(self, arch):
        super().__init__()
        self.arch, self.overlaps_launches, self.shared_memory_bytes = arch, arch >= 90, SHARED_MEMORY_BYTES[arch]
        self.has_tensor_accelerator = arch >= 90
        self.compiled = {}

    def launch(self, *_):
        pass

    def launch_triton(self, kernel, grid, arguments, options):
        binary = kernel.warmup(*arguments, grid=grid, **options)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= self.shared_memory_bytes, (binary.name, binary.metadata.shared, options)
        for name, argument in zip(kernel.arg_names, arguments, strict=False):
            assert argument is not None or binary.src.signature[name] == "constexpr", f"{name} can't be None"
        self.compiled[binary.hash] = binary

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(arch):
    gpu = AbsentGpu(arch)
    triton.runtime.driver.set_active(gpu)
    ops = CudaOps(gpu, torch.bfloat16, exact=True)
    for rows in {min(rows, 2048) for rows in row_counts_of_every_tile()}:
        for outputs in (512, 16384):
            x, weight, out = (
                torch.empty(shape, dtype=ops.dtype) for shape in [(rows, 512), (outputs, 512), (rows, outputs)]
            )
            ops.linear(x, Matrix(weight, outputs, 512, PlainRows(ops.dtype)), out)
    for dtype, heads, head_size in [(torch.bfloat16, 8, 128), (torch.float16, 6, 64), (torch.bfloat16, 2, 256)]:
        sequences = Sequences(CudaOps(gpu, dtype), [40], heads, 2, head_size)
        for rows in (1, 40):
            sequences.attend([(0, 0, rows)])
    sequences.attend([(0, 0, 40)], cap=50)
    shrink(CudaOps(gpu, torch.bfloat16), 16, 512, PREFILL_SLOTS)
    expand(CudaOps(gpu, torch.bfloat16), 16, 512, 1024, 512, True, PREFILL_SLOTS)
    print(*sorted(binary.name for binary in gpu.compiled.values()))
    return gpu


if __name__ == "__main__":
    main(int(sys.argv[1]))
