"""Changes the logits before sampling, as requests ask: grammar masks, allowed tokens, biases, bans and penalties."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.structured.guide import MASK_WAIT_SECONDS
from asyncllm.types.errors import DeadEndError, EngineGenerateError
from asyncllm.worker.messages import Penalties, SequenceInput, SequenceResult

Upload = Callable[[npt.NDArray[Any]], Tensor]
# Given a sequence's id and a deadline, returns the masks that are ready, for its sampling rows from the first on.
# A mask has a bit for each token that may come next. It is not part of the step's input, because it is computed while
# the forward pass runs.
MaskSource = Callable[[int, float], Sequence[npt.NDArray[np.int32]]]

# For each value of a mask's byte: what to add to the logits of its eight tokens.
_MASK_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -math.inf).astype(np.float32)
_MASKED_AT_ONCE = 32  # rows; bounds the temporary tensors
_NOTHING_LEFT = "no token is left that all of this request's constraints allow"


def process_logits(
    logits: Tensor, inputs: Mapping[int, SequenceInput], mask_source: MaskSource, upload: Upload
) -> dict[int, SequenceResult]:
    """`inputs` has the sequences to change, by their first sampling row. Returns the rows whose sample must be ignored.

    A draft ends at such a row, so the rows behind it may be left unprocessed.
    """
    biases: list[npt.NDArray[np.float64]] = []
    penalties: list[npt.NDArray[np.float64]] = []
    masks: dict[int, npt.NDArray[np.int32]] = {}
    unsampled: dict[int, SequenceResult] = {}
    deadline = time.monotonic() + MASK_WAIT_SECONDS
    for first_row, one in inputs.items():
        spec, rows = one.sample, range(first_row, first_row + 1 + one.drafted)
        assert spec is not None
        if spec.is_guided:
            try:
                own_masks = mask_source(one.sequence_id, deadline)
            except Exception as error:  # one request's grammar must not fail the other rows
                kind = DeadEndError if isinstance(error, DeadEndError) else EngineGenerateError
                unsampled[first_row] = SequenceResult(error=kind(str(error)))
                continue
            if len(own_masks) < len(rows):
                unsampled[rows[len(own_masks)]] = SequenceResult(mask_was_late=True)
                rows = rows[: len(own_masks)]
            masks.update(zip(rows, own_masks, strict=False))
        if spec.penalties:
            draft = one.tokens[len(one.tokens) - one.drafted :]
            penalties += _penalty_tables(spec.penalties, draft, [row * logits.shape[1] for row in rows])
        for row in rows:
            first, banned = row * logits.shape[1], spec.banned
            if (mask := masks.get(row)) is not None:
                if banned and _allows_only(mask, banned):  # where a grammar allows only the end, min_tokens gives way
                    banned = ()
                if not _allows_any(mask, spec.allowed_token_ids, banned):
                    unsampled[row] = SequenceResult(error=DeadEndError(_NOTHING_LEFT))
            if spec.allowed_token_ids is not None:
                allowed = upload(np.array(spec.allowed_token_ids, np.int64))
                kept = logits[row, allowed]
                logits[row].fill_(-math.inf)[allowed] = kept
            if spec.logit_bias or banned:
                bias = {**(spec.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
                biases.append(np.array([(first + token, amount) for token, amount in bias.items()], np.float64))
    if masks:
        _apply_masks(logits, masks, upload)
    flat = logits.view(-1)
    if biases:
        places, amounts = upload(np.concatenate(biases).T.copy())
        flat[places.long()] += amounts.float()
    if penalties:
        places, divisors, amounts = upload(np.concatenate(penalties).T.copy())
        seen = flat[places.long()]
        flat[places.long()] = (torch.where(seen > 0, seen / divisors, seen * divisors) - amounts).float()
    return unsampled


def _apply_masks(logits: Tensor, masks: Mapping[int, npt.NDArray[np.int32]], upload: Upload) -> None:
    """Masks travel as bits, and are expanded on the device."""
    if logits.is_cpu:  # torch is slower at this, and would wake threads that compete with the kernels'
        values = logits.numpy()
        for row, mask in masks.items():
            values[row] += _MASK_BIASES.take(mask.view(np.uint8), 0).ravel()[: values.shape[1]]
    else:
        _apply_masks_in_torch(logits, masks, upload)


def _apply_masks_in_torch(logits: Tensor, masks: Mapping[int, npt.NDArray[np.int32]], upload: Upload) -> None:
    rows, table = upload(np.array(list(masks), np.int64)), upload(_MASK_BIASES)
    packed = upload(np.stack(list(masks.values()))).view(torch.uint8)
    for some_rows, some in zip(rows.split(_MASKED_AT_ONCE), packed.split(_MASKED_AT_ONCE), strict=True):
        biases = table.index_select(0, some.flatten().int()).view(len(some), -1)
        logits.index_add_(0, some_rows, biases[:, : logits.shape[1]])


def _allows_only(mask: npt.NDArray[np.int32], tokens: Sequence[int]) -> bool:
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    bits[list(tokens)] = 0
    return not bits.any()


def _allows_any(mask: npt.NDArray[np.int32], allowed: Sequence[int] | None, banned: Sequence[int]) -> bool:
    if allowed is None:
        return bool(mask.any())
    tokens = np.setdiff1d(allowed, banned).astype(np.int64)
    return bool((mask[tokens >> 5] >> (tokens & 31) & 1).any())


def _penalty_tables(
    penalties: Penalties, draft: Sequence[int], row_starts: Sequence[int]
) -> Iterator[npt.NDArray[np.float64]]:
    """A table for each row, which counts the guesses before it too.

    It has a line for each token seen: its index among all rows' logits, the repetition penalty, and what to subtract.
    """
    tokens, counts = np.array(penalties.tokens), np.array(penalties.counts)
    for start, guess in zip(row_starts, (None, *draft), strict=False):
        if guess is not None:
            if guess not in tokens:
                tokens, counts = np.append(tokens, guess), np.append(counts, 0)
            counts += tokens == guess
        amounts = penalties.frequency * counts + penalties.presence * (counts > 0)
        yield np.stack([start + tokens, np.full(len(tokens), penalties.repetition), amounts], 1, dtype=np.float64)
