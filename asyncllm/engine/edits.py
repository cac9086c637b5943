"""What requests ask to have changed in the logits before a token is drawn."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.engine.plan import Draw

Upload = Callable[[npt.NDArray[Any]], Tensor]


def edit_logits(logits: Tensor, draws: Mapping[int, Draw], upload: Upload) -> dict[int, str]:
    """Apply biases, bans and penalties in vLLM's order. Returns, by row, why no token can be drawn there."""
    shifts: list[npt.NDArray[np.float64]] = []
    penalties: list[npt.NDArray[np.float64]] = []
    for row, draw in draws.items():
        params, first = draw.params, row * logits.shape[1]
        if params.allowed_token_ids is not None:
            allowed = upload(np.array(params.allowed_token_ids, np.int64))
            kept = logits[row, allowed]
            logits[row].fill_(-math.inf)[allowed] = kept
        if params.logit_bias or draw.banned:
            shift = {**(params.logit_bias or {}), **dict.fromkeys(draw.banned, -math.inf)}
            shifts.append(np.array([(first + token, amount) for token, amount in shift.items()], np.float64))
        if len(draw.history):
            penalties.append(_penalties(draw, first))
    flat = logits.view(-1)
    if shifts:
        places, amounts = upload(np.concatenate(shifts).T.copy())
        flat[places.long()] += amounts.float()
    if penalties:
        places, divisors, amounts = upload(np.concatenate(penalties).T.copy())
        seen = flat[places.long()]
        flat[places.long()] = (torch.where(seen > 0, seen / divisors, seen * divisors) - amounts).float()

    return {}


def _penalties(draw: Draw, first: int) -> npt.NDArray[np.float64]:
    """A line for each token seen: its place among all logits, the repetition penalty, and what to subtract."""
    params, history = draw.params, np.asarray(draw.history, np.int64)
    seen, indices = np.unique(history, return_inverse=True)
    generated = np.bincount(indices[draw.prompt_length :], minlength=len(seen))
    amounts = params.frequency_penalty * generated + params.presence_penalty * (generated > 0)
    return np.stack([first + seen, np.full(len(seen), params.repetition_penalty), amounts], 1, dtype=np.float64)
