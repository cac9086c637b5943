"""The other back ends are compared with the reference, and the reference with float64 formulas."""

from itertools import islice

import pytest
import torch

from asyncllm.ops.reference.backend import ReferenceOps
from tests.ops.contract import OpsContract
from tests.ops.contract_attention import AttentionVariantsContract
from tests.ops.contract_experts import ExpertsContract
from tests.ops.contract_recurrent import RaggedRecurrentContract, RecurrentContract
from tests.ops.contract_scaled_kv import ScaledKVContract
from tests.ops.formulas import splitmix64


class TestReference(OpsContract, ExpertsContract, AttentionVariantsContract, RecurrentContract, ScaledKVContract):
    @pytest.fixture
    def ops(self):
        return ReferenceOps(torch.bfloat16)


class TestReferenceInFloat32(OpsContract, ExpertsContract, AttentionVariantsContract, RaggedRecurrentContract):
    """Without the rounding of KV to 16 bits, the bounds are a thousand times tighter."""

    @pytest.fixture
    def ops(self):
        return ReferenceOps(torch.float32)


def test_the_oracles_generator_gives_the_known_stream_of_seed_0():
    assert list(islice(splitmix64(0), 2)) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
