"""From logits to log-probabilities and tokens. The native kernels must pick the very same tokens."""

import math

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.kernels import NO_TOKEN, SAMPLE_SETTINGS

WEIGHT_ONE = 2**31  # the sampling weight of the likeliest token
_MASK64 = 2**64 - 1


def log_softmax(logits: Tensor) -> None:
    logits.copy_(logits.log_softmax(-1))


def sample(logits: Tensor, settings: Tensor, out: Tensor) -> None:
    rows = zip(logits.cpu(), settings.cpu().numpy().view(SAMPLE_SETTINGS).ravel(), strict=True)
    out.copy_(torch.tensor([_sample_row(row, setting) for row, setting in rows]))


def random_bits(seed: int, position: int) -> int:
    """Output number `position` of a SplitMix64 stream. It keeps no state, so other requests can't change it."""

    def mix(z: int) -> int:
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK64
        return z ^ z >> 31

    return mix((mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) & _MASK64)


def _sample_row(logits: Tensor, setting: np.void) -> int:
    """Weights are integers, so that their sums are the same in any order and a kernel need not sort."""
    seed, position, top_k, temperature, top_p, min_p, _ = setting.item()
    best = logits.max()
    if not best.isfinite():
        return NO_TOKEN
    if temperature == 0:
        return int(logits.argmax())
    weights = (torch.exp((logits - best) / temperature) * WEIGHT_ONE).long()
    weights[weights < int(min_p * WEIGHT_ONE)] = 0
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        needed = max(math.ceil(top_p * int(weights.sum())), 1)
        weights[weights < ranked[torch.searchsorted(ranked.cumsum(0), needed)]] = 0
    target = random_bits(seed, position) * int(weights.sum()) >> 64
    return int(torch.searchsorted(weights.cumsum(0), target, right=True))
