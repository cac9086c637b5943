"""The CPU's recurrent ops. They take float32 alone, so one type of weights is enough."""

from contextlib import closing

import pytest
import torch

from asyncllm.ops.cpu.backend import CpuOps
from tests.ops.contract_recurrent import RaggedRecurrentContract


@pytest.fixture(scope="module")
def ops():
    with closing(CpuOps(torch.bfloat16, threads=2)) as ops:
        yield ops


class TestContract(RaggedRecurrentContract):
    pass
