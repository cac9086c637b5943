"""What a layer's mixer declares that it caches."""

from typing import NamedTuple


class LayerCache(NamedTuple):
    """A key and a value for each token."""

    kv_heads: int
    head_size: int
    window: int = 0  # a row reads only this many tokens, itself included; 0 for all


class SharedCache(NamedTuple):
    """The mixer writes nothing. It reads an earlier layer's KV, and no further back than that layer's window."""

    layer: int


class RecurrentCache(NamedTuple):
    """No KV, but one state for each sequence, which sums up all of its tokens so far."""

    floats: int


Cache = LayerCache | SharedCache | RecurrentCache
