"""Whole models in which some layers have a window."""

from tests.cuda.kinds import KINDS
from tests.gpu.contract_kinds import KindContract, kinds


class TestKinds(KindContract):
    kind = kinds(
        {name: kind for name, kind in KINDS.items() if "sliding_window" in kind.case.config and not kind.engine_args}
    )
