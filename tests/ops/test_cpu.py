import pytest
import torch

from asyncllm.ops.cpu.backend import CpuOps
from tests.ops.contract import OpsContract


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def ops(request):
    ops = CpuOps(request.param, threads=2)
    yield ops
    ops.close()


class TestContract(OpsContract):
    pass
