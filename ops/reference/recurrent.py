"""The ops that carry a state along each sequence, and that copy states."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from asyncllm.ops.batch import NO_SLOT, Batch
from asyncllm.ops.formats.base import PANEL
from asyncllm.ops.operands import Convolution, DeltaRule, StatePool


def short_conv(batch: Batch, x: Tensor, convolution: Convolution, states: StatePool, offset: int, out: Tensor) -> None:
    weights, bias, is_gated = convolution
    taps, channels = weights.shape
    parts = x.float().split(channels, 1)
    inputs = parts[0] * parts[2] if is_gated else parts[0]

    def advance(state: Tensor, row: int) -> Tensor:
        window = torch.cat([state, inputs[row, None]])
        total = (window * weights).sum(0) + (0 if bias is None else bias)
        out[row] = parts[1][row] * total if is_gated else silu(total)
        return window[1:]

    _scan(batch, states, offset, (taps - 1, channels), advance)


def gated_delta(
    batch: Batch, qkv: Tensor, gates: Tensor, rule: DeltaRule, states: StatePool, offset: int, out: Tensor
) -> None:
    """A state's columns never meet, so each of its panels is a small matrix that follows the rule by itself."""
    heads, key_width, padding = len(rule.rates), rule.key_heads * rule.key_size, -rule.value_size % PANEL
    queries, keys, values = qkv.float().tensor_split([key_width, 2 * key_width], 1)
    queries, keys = (_unit_heads(one, rule) for one in (queries, keys))
    values = pad(values.unflatten(1, (heads, -1)), (0, padding)).unflatten(2, (-1, 1, PANEL))
    b, a = gates[:, -2 * heads :, None, None, None].float().chunk(2, 1)
    strengths = b.sigmoid()
    decays = (rule.rates.view(-1, 1, 1, 1) * softplus(a + rule.time_bias.view(-1, 1, 1, 1))).exp()

    def advance(state: Tensor, row: int) -> Tensor:
        state = decays[row] * state
        state = state + keys[row].mT * (strengths[row] * (values[row] - keys[row] @ state))
        out[row] = (queries[row] @ state).flatten(1)[:, : rule.value_size].flatten() / rule.key_size**0.5
        return state

    _scan(batch, states, offset, (heads, values.shape[2], rule.key_size, PANEL), advance)


def gather_pages(states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
    pages.copy_(states.data[list(blocks), : states.page_floats])


def scatter_pages(states: StatePool, blocks: Sequence[int], pages: Tensor) -> None:
    states.data[list(blocks), : states.page_floats] = pages.to(states.data.device)


def _unit_heads(x: Tensor, rule: DeltaRule) -> Tensor:
    """`[rows, value_heads, 1, 1, key_size]`, so that it multiplies each of a head's panels."""
    heads = x.reshape(len(x), rule.key_heads, 1, 1, rule.key_size)
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
    return heads.repeat_interleave(len(rule.rates) // rule.key_heads, 1)


def _scan(
    batch: Batch, states: StatePool, offset: int, shape: tuple[int, ...], advance: Callable[[Tensor, int], Tensor]
) -> None:
    """Take each sequence's state through its rows, and store it wherever the batch says."""
    assert batch.states is not None
    zeros = states.data.new_zeros(shape)
    floats = offset + torch.arange(zeros.numel(), device=zeros.device).view(shape)
    pages, places = floats // states.page_floats, floats % states.page_floats
    sources, targets, copies = (field.tolist() for field in batch.states)
    for source, target, rows in zip(sources, targets, pairwise(batch.row_starts.tolist()), strict=True):
        state = zeros if source == NO_SLOT else states.data[batch.block_tables[source + pages], places]
        for row in range(*rows):
            state = advance(state, row)
            if copies[row] != NO_SLOT:
                states.data[batch.block_tables[copies[row] + pages], places] = state
        if target != NO_SLOT:
            states.data[batch.block_tables[target + pages], places] = state
