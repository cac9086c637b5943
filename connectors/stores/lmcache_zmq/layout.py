"""The tensors that the server keeps our objects as.

It takes one shape for each model name, so each size of object goes by a name of its own. Our own objects are opaque
bytes, kept as a single row. Both transfer modes give that row the same length, so each reads what the other wrote.
"""

import math
from typing import NamedTuple

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec

# What a row is made of in the lmcache_driven mode. The server copies it item by item, so wide items are faster, and
# this is the widest dtype that every device has for KV. It divides the size of every object.
BLOCK_DTYPE = "float32"


class Layout(NamedTuple):
    model: str
    dtype: str
    shape: tuple[int, ...]  # a row, as [1, 1, items]; or real KV, as [2, layers, tokens, width]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * chunk.ITEM_SIZE[self.dtype]

    @property
    def is_row(self) -> bool:
        return len(self.shape) == 3

    @property
    def block_items(self) -> int:
        return self.size // chunk.ITEM_SIZE[BLOCK_DTYPE]

    @property
    def forms(self) -> list[tuple[str, tuple[int, ...]]]:
        """Each dtype and shape that the server may report for such an object, by the mode that stored it."""
        ours = [(self.dtype, self.shape)]
        return [*ours, (BLOCK_DTYPE, (1, 1, 1, self.block_items))] if self.is_row else ours


def row_layout(spec: ChunkSpec, size: int) -> Layout:
    model = f"asyncllm-{chunk.identity(spec).hex()}"
    if size != chunk.stored_size(spec):
        model += f"-{size}"
    # The server need not know of 8-bit dtypes, since a row is only bytes to it.
    dtype = spec.dtype if chunk.ITEM_SIZE[spec.dtype] > 1 else BLOCK_DTYPE
    return Layout(model, dtype, (1, 1, size // chunk.ITEM_SIZE[dtype]))
