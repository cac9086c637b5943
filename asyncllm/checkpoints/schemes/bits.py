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


def reordered_stride(bits: int) -> int:
    return 8 if WORD_BITS % bits else bits


def reorder(words: Tensor, bits: int, order: Tensor) -> Tensor:
    """Like `unpack`, but the values go into words again, `reordered_stride` bits apart, as those transpose faster."""
    stride = reordered_stride(bits)
    result, per_word = words.new_zeros(word_count(len(order), stride), words.shape[1]), WORD_BITS // stride
    for place in range(per_word):
        values = unpack(words, bits, order[place::per_word]).to(torch.int32)
        result[: len(values)] |= values.bitwise_left_shift_(place * stride)
    return result


def columns_as_rows(words: Tensor) -> Tensor:
    """uint8 `[columns, bytes]`."""
    return words.T.contiguous().flatten().view(torch.uint8).view(words.shape[1], -1)
