"""The points at which building a worker involves other ranks. Every rank builds its own with the same code."""

from typing import TypeVar

from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import KVPool, PagedKV
from asyncllm.ops.backend import Ops
from asyncllm.ops.pool import BYPASS_VARIABLE
from asyncllm.ops.rank_group import ALONE, RankGroup
from asyncllm.worker.executor import RunnerWrapper

Decision = TypeVar("Decision")


class Role:
    """As it stands, that of an engine with one rank. The leader and a follower each override it."""

    ranks: RankGroup = ALONE
    wrap_runner: RunnerWrapper | None = None

    def agree(self, decision: Decision) -> Decision:
        """Every rank is given the leader's."""
        return decision

    def join(self, ops: Ops, fingerprint: str) -> None:
        """Called once the weights are loaded, with the loader's fingerprint. From here on, collectives work."""

    def whole_kv(self, ops: Ops, layout: PoolLayout, own: PagedKV) -> KVPool:
        """The pool that offload copies to and from."""
        return own

    def close(self) -> None:
        """Called after the executor has closed. It may be called again."""


def describe_rank(ops: Ops, fingerprint: str) -> dict[str, object]:
    """What all ranks must have in common, or they would mix two models, or not call the same collectives."""
    return {
        "weights": fingerprint,
        "kernels": (ops.name, str(ops.dtype), "exact" if ops.exact else "not exact", *ops.replaced_kernels),
        BYPASS_VARIABLE: ops.pool.bypass,
    }
