"""The weights and caches that ops work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from asyncllm.ops.formats.base import PANEL, WeightFormat


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight of `[outputs, inputs]`. Its format says how `data` is laid out."""

    data: Tensor
    outputs: int
    inputs: int
    format: WeightFormat
    bias: Tensor | None = None  # float32 [outputs]
    input_order: Tensor | None = None  # int32 [inputs]: column i of `data` belongs to input `input_order[i]`

    def decode(self) -> Tensor:
        weights = self.format.decode(self.data, self.outputs, self.inputs)
        return weights if self.input_order is None else weights[:, self.input_order.argsort()]


@dataclass(frozen=True, eq=False)
class MatrixStack:
    """Matrices of one shape and format, such as a layer's experts. Each tensor has a row for each of them."""

    data: Tensor
    outputs: int
    inputs: int
    format: WeightFormat
    bias: Tensor | None = None
    input_order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Matrix:
        """A view of one matrix, through which it can be filled."""
        bias, input_order = (None if part is None else part[index] for part in (self.bias, self.input_order))
        return Matrix(self.data[index], self.outputs, self.inputs, self.format, bias, input_order)


class Router(NamedTuple):
    """How a row's logits become its choice of experts, and their weights.

    The `top_k` experts with the best scores are chosen, best first. A tie goes to the lowest index.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool  # the chosen scores are divided by their sum
    scale: float = 1  # multiplies every weight
    expert_scales: Tensor | None = None  # float32 [experts]; multiplies that expert's weight
    # The rest is for sigmoid scores alone.
    choice_bias: Tensor | None = None  # float32 [experts]; added to the scores for choosing, but not for weighing
    groups: int = 1  # the experts form this many equal runs. A group's score is the sum of its two best
    top_groups: int = 1  # only experts in this many of the best groups may be chosen
    epsilon: float = 1e-20  # added to the sum that `normalize` divides by, since every chosen score may be 0


class FusedMatrix:
    """Modules that read the same input, such as q, k and v, with their outputs side by side.

    Neighbouring modules of one format make one segment, and each segment is one product. Usually there is only one.
    """

    def __init__(self, segments: Sequence[Matrix]) -> None:
        self.segments = segments
        self.inputs = segments[0].inputs
        self.outputs = sum(segment.outputs for segment in segments)


class FusedStack:
    """A `FusedMatrix` for each expert."""

    def __init__(self, segments: Sequence[MatrixStack]) -> None:
        self.segments = segments
        self.inputs = segments[0].inputs
        self.outputs = sum(segment.outputs for segment in segments)


@dataclass(eq=False)
class AdapterStack:
    """One module's LoRA adapters, a slot each. A kernel reads only as much of a slot as that adapter's rank needs."""

    a: Tensor  # [slots, room for max_rank * inputs], in the back end's own layout
    b: Tensor  # [slots, room for outputs * max_rank]
    ranks: Tensor  # int32 [slots], padded to RANK_STEP; 0 where the slot's adapter leaves this module alone
    slots: int
    max_rank: int  # padded likewise
    inputs: int
    outputs: int


class KVLayout(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype

    @property
    def is_scaled(self) -> bool:
        """Whether it holds 8-bit codes, with a scale for each token and head."""
        return self.dtype.itemsize == 1

    @property
    def width(self) -> int:
        return kv_width(self.kv_heads, self.head_size, self.dtype)

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.width * self.dtype.itemsize

    def chunk_shape(self, tokens: int) -> tuple[int, int, int, int]:
        """LMCache's layout: keys then values, by layer, by token."""
        return (2, self.layers, tokens, self.width)


def kv_width(kv_heads: int, head_size: int, dtype: torch.dtype) -> int:
    """The elements that one token's keys take in one layer, as do its values.

    With 8 bits, that is every head's codes, then a float32 scale for each head, then zeros up to a multiple of 16
    bytes, which is what a GPU loads at once.
    """
    if dtype.itemsize > 1:
        return kv_heads * head_size
    return -(-kv_heads * (head_size + torch.float32.itemsize) // 16) * 16


class KVCache(NamedTuple):
    """Paged keys and values, with `data` in its back end's own layout. Unwritten slots may hold anything."""

    data: Tensor
    layout: KVLayout
    blocks: int
    spacing: int = 1  # in a pool that it shares with other caches, the pool's block b is its block `b * spacing`


class StatePool(NamedTuple):
    """The KV pool's memory, as recurrent layers see it.

    A sequence's state is one array of floats, in which each layer has a stretch. It is cut into pages, one to a block,
    so float `i` is `data[table[i // page_floats], i % page_floats]`. A stretch may cross from one page to the next.
    """

    data: Tensor  # float32 [blocks, at least page_floats]
    page_floats: int


class Convolution(NamedTuple):
    """A causal convolution of each channel with its own few taps. Its state is the last inputs, oldest first."""

    weights: Tensor  # float32 [taps, channels], for the oldest input first
    bias: Tensor | None  # float32 [channels]
    # A row holds b, c and x, each with all channels, and gives c * conv(b * x). Otherwise it gives silu(conv(x)).
    is_gated: bool

    @staticmethod
    def state_floats(taps: int, channels: int) -> int:
        return (taps - 1) * channels


class DeltaRule(NamedTuple):
    """Gated DeltaNet's recurrence. Each value head has a matrix S of `[key_size, value_size]` as its state.

    q and k are first divided by sqrt(their sum of squares + 1e-6), and q also by sqrt(key_size). Then, for each row:

        S = exp(rate * softplus(a + time_bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        out = q @ S

    Consecutive value heads share a key head. The state is `[value_heads, panels, key_size, PANEL]`, where a panel has
    neighbouring columns of S. The last is padded with columns for which v is 0, and they are written like any other.
    """

    key_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # float32 [value_heads], all negative
    time_bias: Tensor  # float32 [value_heads]

    @staticmethod
    def state_floats(value_heads: int, key_size: int, value_size: int) -> int:
        return value_heads * key_size * -(-value_size // PANEL) * PANEL
