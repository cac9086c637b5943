"""The order in which a GGUF file has Qwen3.5's value heads.

In `transformers`, the value heads that share a key head are neighbours. llama.cpp's converter tiles them instead: the
first one of every key head, then every second one, and so on. Our ops and PEFT's adapters need the original order.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class TiledHeads(NamedTuple):
    """One dimension of a tensor."""

    key_heads: int
    value_heads: int
    size: int  # the elements that belong to one value head
    first: int = 0  # those before this one belong to queries and keys, and are in their places

    def positions(self) -> Tensor:
        """Where each element is stored, in the original order."""
        tiled = torch.arange(self.value_heads * self.size).view(-1, self.key_heads, self.size)
        return torch.cat([torch.arange(self.first), self.first + tiled.transpose(0, 1).flatten()])
