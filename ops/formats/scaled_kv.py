"""KV in 8 bits: int8 or float8_e4m3fn codes, with a float32 scale for each token and head.

A few channels of a key are much larger than the rest, and would take all of the codes' range. So each head is first
turned: multiplied, in groups of `turn_size` elements, by a Hadamard matrix, which spreads them over their group. Keys
are turned after RoPE, and values are turned too. Attention need not turn the cache back. It can turn the query and the
weighted sum of the values instead, and divide both the scores and that sum by `turn_size`.

A head's scale is its largest turned magnitude over the largest code, and a code is the nearest to its element over the
scale, with ties to even. Heads with NaN or infinity get a scale of NaN, so that the fault shows in what attends to
them. Their codes are 0, as are those of heads whose scale is too small for a normal float32.

`kv_width` in `ops/operands.py` says how a token's codes and scales lie in a stored chunk.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

SCALED_KV_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}  # named as in `ops/cpu/src/abi.h`
LARGEST_CODES = {torch.int8: 127, torch.float8_e4m3fn: 448}
LARGEST_TURN = 32


def kv_identity(dtype: torch.dtype) -> str:
    """What the keys of stored chunks must say of KV in this dtype. It is empty unless the dtype has 8 bits."""
    return f"KV in {dtype}, turned in groups of up to {LARGEST_TURN}" if dtype in LARGEST_CODES else ""


def turn_size(head_size: int) -> int:
    return math.gcd(head_size, LARGEST_TURN)


def turn(heads: Tensor) -> Tensor:
    """Multiply each group of the last dimension by Sylvester's matrix. Doing so twice multiplies by `turn_size`."""
    for stage in range(turn_size(heads.shape[-1]).bit_length() - 1):
        first, second = torch.unflatten(heads, -1, (-1, 2, 1 << stage)).unbind(-2)
        heads = torch.stack([first + second, first - second], -2).flatten(-3)
    return heads


def encode(heads: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """From `[..., kv_heads, head_size]` to `[..., width]`."""
    turned = turn(heads.float())
    # On a GPU, torch divides by a plain number by multiplying with its reciprocal, which may round differently.
    scales = turned.abs().amax(-1, keepdim=True) / turned.new_full((), LARGEST_CODES[dtype])
    scales = scales.where(scales.isfinite(), math.nan)
    steps = (turned / scales).where(scales >= torch.finfo(torch.float32).tiny, 0)
    codes = (steps if dtype.is_floating_point else steps.round()).to(dtype)
    row = torch.cat([part.flatten(-2).contiguous().view(torch.uint8) for part in (codes, scales)], -1)
    return pad(row, (0, width - row.shape[-1])).view(dtype)


def decode(rows: Tensor, kv_heads: int, head_size: int) -> Tensor:
    """From `[..., width]` to `[..., kv_heads, head_size]` in float32."""
    end = kv_heads * head_size
    codes = torch.unflatten(rows[..., :end].float(), -1, (kv_heads, head_size))
    scale_bytes = rows[..., end : end + kv_heads * torch.float32.itemsize]
    scales = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
    return turn(codes) * (scales[..., None] / turn_size(head_size))
