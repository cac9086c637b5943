"""The weights and caches that ops work on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Matrix:
    """A weight of `[outputs, inputs]`, with `data` in its back end's own layout."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # float32 [outputs]


@dataclass(eq=False)
class AdapterStack:
    """One module's LoRA adapters, a slot each. Only as much of a slot is read as its own rank needs."""

    a: Tensor  # [slots, room for max_rank * inputs], in the back end's own layout
    b: Tensor  # [slots, room for outputs * max_rank]
    ranks: Tensor  # int32 [slots], padded; 0 where the slot's adapter leaves this module alone
    slots: int
    max_rank: int  # padded
    inputs: int
    outputs: int


class KVLayout(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.dtype.itemsize

    def chunk_shape(self, tokens: int) -> tuple[int, int, int, int]:
        """LMCache's layout: keys then values, by layer, by token."""
        return (2, self.layers, tokens, self.kv_heads * self.head_size)


class KVCache(NamedTuple):
    """Paged keys and values, with `data` in its back end's own layout. Unwritten slots may hold anything."""

    data: Tensor
    layout: KVLayout
    blocks: int
