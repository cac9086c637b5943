"""One layer's attention, as config.json describes it."""

from typing import Any, Literal, NamedTuple

from asyncllm.models.rope import Rope


class QueryGrowth(NamedTuple):
    """The query at position p is multiplied by `1 + strength * ln(1 + p // period)`."""

    strength: float
    period: float


class AttentionConfig(NamedTuple):
    """The names of these fields are part of stored chunks' keys, so never rename one, or change a default."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # 0 if it has none
    rope: Rope  # empty if it has none
    # What a QK norm takes its mean over. None if there is no such norm.
    query_key_norm: Literal["head", "all heads"] | None
    # RoPE turns an element with its neighbour, or with the one at the same place in the other half.
    rope_pairs: Literal["halves", "neighbours"] = "halves"
    query_growth: QueryGrowth | None = None
    gate: Literal["head", "element"] | None = None  # the result is multiplied by a softplus gate for each of these
    value_norm: bool = False  # each head of the values gets a norm without weights
    keys_are_values: bool = False  # one projection gives both
    kv_layer: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    gate_in_queries: bool = False  # each head's query is followed by a sigmoid gate for each element of its result

    def describe(self) -> dict[str, Any]:
        """Defaults are left out, so that a new field keeps the keys of the models that don't use it."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
