"""Integers that lie side by side in 32-bit words, the first lowest. One may straddle two words."""

import torch
from torch import Tensor

from asyncllm.ops.formats.packed import WORD_BITS


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // WORD_BITS)


def unpack(words: Tensor, bits: int, which: Tensor) -> Tensor:
    """Each column of `words` is one run of values. Gives uint8 `[len(which), columns]`: the values at those places."""
    word, shift = which * bits // WORD_BITS, (which * bits % WORD_BITS).to(torch.int32)[:, None]
    values = words.index_select(0, word).bitwise_right_shift_(shift)
    if WORD_BITS % bits:
        in_first = (WORD_BITS - shift).clamp(max=bits)
        following = words.index_select(0, (word + 1).clamp(max=len(words) - 1))
        values = values & (1 << in_first) - 1 | following << in_first
    return values.to(torch.uint8).bitwise_and_((1 << bits) - 1)
