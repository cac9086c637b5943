"""Compiles, for one GPU that isn't here, every Triton kernel that the back end would launch on it.

It is a script because Triton chooses between compiler and interpreter once, when it is imported.
"""

import re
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
from tests.ops.contract_attention import bidirectional, latent, with_sinks
from tests.ops.contract_experts import grouped, skewed_choices, stack
from tests.ops.contract_scaled_kv import attend_latent
from tests.ops.steps import Sequences, activations, matrix, poisoned

# The most shared memory that a block may have. sm_80 code is also held to the least of its family (sm_86).
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}
A100_SHARED_MEMORY_BYTES = 163 << 10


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


def assert_same_products(gpu, attend):
    """The layout of a product's operands sets the order of its sums, which the interpreter does not show."""

    def products(rows):
        before = set(gpu.compiled)
        attend(rows)
        (code,) = (one.asm["ttgir"] for key, one in gpu.compiled.items() if key not in before and one.name == "_attend")
        return re.findall(r"#ttg.nvidia_mma<.*>|kWidth = \d+", code)

    decoding, prefilling = products(1), products(40)
    assert set(decoding) == set(prefilling), (decoding, prefilling)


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
    matrices = stack(ops, 0, 4, 128, 512, bias=True)
    for rows, top_k in [(1, 2), (2, 2), (20, 2), (20, None), (70, 2)]:
        choices = top_k and skewed_choices(ops, rows, top_k, 4)
        grouped(ops, activations(ops, 0, rows, 512), matrices, choices, rows * (top_k or 4))
    ops.linear(activations(ops, 0, 70, 512), matrix(ops, 0, 6, 512), poisoned(ops, 70, 6, dtype=torch.float32))
    # A shared expert's gate. Triton makes an integer that is 1 a constant, which its interpreter does not.
    ops.linear(activations(ops, 0, 1, 512), matrix(ops, 0, 1, 512), poisoned(ops, 1, 1))
    for dtype, heads, head_size in [(torch.bfloat16, 8, 128), (torch.float16, 6, 64), (torch.bfloat16, 2, 256)]:
        sequences = Sequences(CudaOps(gpu, dtype), [40], heads, 2, head_size)
        for rows in (1, 40):
            sequences.attend([(0, 0, rows)])
    sequences.attend([(0, 0, 40)], cap=50)
    bidirectional(ops, parts=[(2, 0, 19)])
    # These need the most shared memory. An A100 has less of it than Hopper, and is given as many stages.
    gpu.shared_memory_bytes = min(gpu.shared_memory_bytes, A100_SHARED_MEMORY_BYTES)
    for parts in ([(0, 0, 1)], [(0, 0, 40)]):
        with_sinks(ops, parts=parts, heads=8, kv_heads=1, head_size=512)
        latent(ops, parts, heads=128, size=512, rotary=64)
    # With 8-bit KV: the usual head, and the shapes that need the most shared memory.
    over_codes = Sequences(ops, [40], 8, 2, 128, kv_dtype=torch.float8_e4m3fn)
    assert_same_products(gpu, lambda rows: over_codes.attend([(0, 0, rows)]))
    for parts in ([(0, 0, 1)], [(0, 0, 40)]) if arch == 80 else ():  # they are slow to compile, and it has the least
        for head_size in (256, 512):
            Sequences(ops, [40], 8, 1, head_size, kv_dtype=torch.int8).attend(parts)
        attend_latent(Sequences(ops, [40], 0, 1, 288, rotated=64, kv_dtype=torch.int8), parts, heads=128, size=512)
    shrink(CudaOps(gpu, torch.bfloat16), 16, 512, PREFILL_SLOTS)
    expand(CudaOps(gpu, torch.bfloat16), 16, 512, 1024, 512, True, PREFILL_SLOTS)
    print(*sorted(binary.name for binary in gpu.compiled.values()))
    return gpu


if __name__ == "__main__":
    main(int(sys.argv[1]))
