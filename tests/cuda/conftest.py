import math
import os
import sys

import pytest
import torch

from asyncllm.ops.host import allocate_sparse

if "triton" in sys.modules:
    raise pytest.UsageError("Triton picks its interpreter on import, so run tests/cuda on its own: make test-cuda")
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def make_ops():
    """Triton's interpreter has no bfloat16, and cuBLAS no stand-in: hence float16 and exact."""
    from asyncllm.ops.cuda.backend import CudaOps
    from tests.cuda.host import HostRuntime

    def make(dtype=torch.float16, runtime=None, exact=True, graphs=True):
        return CudaOps(runtime or HostRuntime(), dtype, exact=exact, graphs=graphs)

    return make


@pytest.fixture
def no_checks(monkeypatch):
    """The checks at start are slow here, and have tests of their own."""
    for name in ("failing_ops", "failing_checks", "failing_quantized_ops"):
        monkeypatch.setattr(f"asyncllm.ops.cuda.backend.{name}", lambda *_: [])


@pytest.fixture
def huge_pools(ops, monkeypatch):
    """From here on, the memory of a pool is not touched until it is used."""
    monkeypatch.setattr(ops, "allocate", lambda dtype, *shape: allocate_sparse(1, math.prod(shape), dtype).view(shape))
