"""Whole models with recurrent layers."""

from tests.architectures.cases.gemma4 import FULL
from tests.architectures.cases.hybrid import LINEAR
from tests.cuda.kinds import KINDS, KINDS_FOR_RANKS, Kind
from tests.gpu.contract_kinds import KindContract, kinds

# The recurrent layer comes first. After a layer of experts, one choice that rounding flips would spoil its state for
# all later tokens.
_CASE = KINDS["Gated DeltaNet, with experts"].case
_STATE_FIRST = Kind(_CASE._replace(config=_CASE.config | {"layer_types": [LINEAR, FULL]}))


class TestKinds(KindContract):
    kind = kinds(
        {
            "short convolutions": KINDS["short convolutions"],
            "Gated DeltaNet, with an adapter": KINDS_FOR_RANKS["hybrid"],
            "Gated DeltaNet, with experts": _STATE_FIRST,
        }
    )
