"""Whole models with 8-bit KV."""

from tests.cuda.kinds import KINDS
from tests.gpu.contract_kinds import KindContract, kinds


def with_kv(name, kv_cache_dtype):
    return KINDS[name]._replace(engine_args=(("kv_cache_dtype", kv_cache_dtype),))


class TestKinds(KindContract):
    kind = kinds(
        {
            "int8 with windows": KINDS["8-bit KV"],
            "int8 latents": with_kv("latent attention", "int8"),
            "fp8 beside a state": with_kv("short convolutions", "fp8"),
        }
    )
