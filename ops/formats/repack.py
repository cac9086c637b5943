"""Turns a file's block layout into a list of bit moves, which bring a block into our packed layout without loss."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.formats.packed import WORD_BITS, Packed
from asyncllm.ops.formats.stored import NO_BIT, BlockLayout

MOST_BLOCK_BYTES = 512  # the CPU kernel's buffer has this size


class Repacking(NamedTuple):
    """Each packed word starts as its entry of `inverted`. Each move then does `word ^= (source << shift) & mask`."""

    inverted: Tensor  # int32 [words]
    moves: Tensor  # int32 [moves, 4]: word, source word, shift (to the right if negative) and mask; sorted by word


@cache
def plan_repacking(layout: BlockLayout) -> Repacking:
    """Bits that go the same distance between the same two words share a move."""
    if layout.nbytes > MOST_BLOCK_BYTES:
        raise ValueError(f"a block of {layout.name} has more than {MOST_BLOCK_BYTES} bytes")
    packed = Packed(layout.encoding)
    inverted = np.zeros(packed.block_words, np.uint32)
    masks: dict[tuple[int, int, int], int] = {}
    for name, targets in packed.positions.items():
        sources = layout.positions[name]
        if sources.shape != targets.shape or sources.max() >= 8 * layout.nbytes:
            raise ValueError(f"{layout.name} must place {list(targets.shape)} bits of {name} within its block")
        for (index, place), target in np.ndenumerate(targets):
            word, bit = divmod(int(target), WORD_BITS)
            inverted[word] |= (layout.inverted.get(name, 0) >> place & 1) << bit
            if (source := int(sources[index, place])) != NO_BIT:
                move = word, source // WORD_BITS, bit - source % WORD_BITS
                masks[move] = masks.get(move, 0) | 1 << bit
    moves = np.array([(*move, mask) for move, mask in sorted(masks.items())]).astype(np.int32)
    return Repacking(torch.from_numpy(inverted.view(np.int32)), torch.from_numpy(moves))
