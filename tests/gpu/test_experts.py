"""Whole models with experts."""

from tests.cuda.kinds import KINDS
from tests.gpu.contract_kinds import KindContract, kinds


class TestKinds(KindContract):
    kind = kinds({name: KINDS[name] for name in ("experts, with an adapter", "quantized experts")})
