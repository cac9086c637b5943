"""A whole model with latent attention."""

from tests.cuda.kinds import KINDS
from tests.gpu.contract_kinds import KindContract, kinds


class TestKinds(KindContract):
    kind = kinds({"latent attention": KINDS["latent attention"]})
