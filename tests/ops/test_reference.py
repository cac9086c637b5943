"""The reference is what the contract compares with. This holds it to the contract's checks that stand on their own."""

import pytest
import torch

from asyncllm.ops.reference import ReferenceOps
from tests.ops.contract import OpsContract


class TestReference(OpsContract):
    @pytest.fixture
    def ops(self):
        return ReferenceOps(torch.bfloat16)
