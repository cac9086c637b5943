"""What requests ask to have changed in the logits before a token is drawn."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.engine.scheduling.token_counts import TokenCounts
from asyncllm.types.errors import DeadEndError, EngineGenerateError
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import MASK_WAIT_SECONDS, SampleSpec, SequenceResult

Upload = Callable[[npt.NDArray[Any]], Tensor]

# For each byte of a guide's mask, what to add to the logits of its eight tokens.
_SHIFTS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -math.inf).astype(np.float32)
_MASKED_AT_ONCE = 32  # rows; bounds the temporary tensors
_NOTHING_LEFT = "no token is left that all of this request's constraints allow"


def edit_logits(logits: Tensor, draws: Mapping[int, SampleSpec], upload: Upload) -> dict[int, SequenceResult]:
    """Apply guides, biases, bans and penalties. Returns what comes of each row whose draw must not count."""
    shifts: list[npt.NDArray[np.float64]] = []
    penalties: list[npt.NDArray[np.float64]] = []
    masks: dict[int, npt.NDArray[np.int32]] = {}
    undrawn: dict[int, SequenceResult] = {}
    deadline = time.monotonic() + MASK_WAIT_SECONDS
    for row, draw in draws.items():
        params, first, banned = draw.params, row * logits.shape[1], draw.banned
        if draw.guide:
            try:
                mask = draw.guide.allowed(deadline)
            except Exception as error:  # whatever it is, the other rows are sound
                kind = DeadEndError if isinstance(error, DeadEndError) else EngineGenerateError
                undrawn[row] = SequenceResult(error=kind(str(error)))
                continue
            if mask is None:
                undrawn[row] = SequenceResult(is_deferred=True)
                continue
            masks[row] = mask
            if banned and _allows_only(mask, banned):  # a text that can't go on ends, short of min_tokens or not
                banned = ()
            if not _allows_any(mask, params.allowed_token_ids, banned):
                undrawn[row] = SequenceResult(error=DeadEndError(_NOTHING_LEFT))
        if params.allowed_token_ids is not None:
            allowed = upload(np.array(params.allowed_token_ids, np.int64))
            kept = logits[row, allowed]
            logits[row].fill_(-math.inf)[allowed] = kept
        if params.logit_bias or banned:
            shift = {**(params.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
            shifts.append(np.array([(first + token, amount) for token, amount in shift.items()], np.float64))
        if draw.tally:
            penalties.append(_penalties(params, draw.tally, first))
    if masks:
        _apply_masks(logits, masks, upload)
    flat = logits.view(-1)
    if shifts:
        places, amounts = upload(np.concatenate(shifts).T.copy())
        flat[places.long()] += amounts.float()
    if penalties:
        places, divisors, amounts = upload(np.concatenate(penalties).T.copy())
        seen = flat[places.long()]
        flat[places.long()] = (torch.where(seen > 0, seen / divisors, seen * divisors) - amounts).float()
    return undrawn


def _apply_masks(logits: Tensor, masks: Mapping[int, npt.NDArray[np.int32]], upload: Upload) -> None:
    """Masks travel as bits, and are expanded on the device."""
    if logits.is_cpu:  # torch is slower at this, and would wake threads that compete with the kernels'
        values = logits.numpy()
        for row, mask in masks.items():
            values[row] += _SHIFTS.take(mask.view(np.uint8), 0).ravel()[: values.shape[1]]
    else:
        _apply_masks_in_torch(logits, masks, upload)


def _apply_masks_in_torch(logits: Tensor, masks: Mapping[int, npt.NDArray[np.int32]], upload: Upload) -> None:
    rows, table = upload(np.array(list(masks), np.int64)), upload(_SHIFTS)
    packed = upload(np.stack(list(masks.values()))).view(torch.uint8)
    for some_rows, some in zip(rows.split(_MASKED_AT_ONCE), packed.split(_MASKED_AT_ONCE), strict=True):
        shifts = table.index_select(0, some.flatten().int()).view(len(some), -1)
        logits.index_add_(0, some_rows, shifts[:, : logits.shape[1]])


def _allows_only(mask: npt.NDArray[np.int32], tokens: Sequence[int]) -> bool:
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    bits[list(tokens)] = 0
    return not bits.any()


def _allows_any(mask: npt.NDArray[np.int32], allowed: Sequence[int] | None, banned: Sequence[int]) -> bool:
    if allowed is None:
        return bool(mask.any())
    tokens = np.setdiff1d(allowed, banned).astype(np.int64)
    return bool((mask[tokens >> 5] >> (tokens & 31) & 1).any())


def _penalties(params: SamplingParams, tally: TokenCounts, first: int) -> npt.NDArray[np.float64]:
    """A line for each token seen: its place among all logits, the repetition penalty, and what to subtract."""
    seen, generated = map(np.array, tally.count())
    amounts = params.frequency_penalty * generated + params.presence_penalty * (generated > 0)
    return np.stack([first + seen, np.full(len(seen), params.repetition_penalty), amounts], 1, dtype=np.float64)
