"""Turns a step's logits into tokens and logprobs, on the device, with one copy to the host."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.ops.backend import Download, Ops
from asyncllm.ops.kernels import NO_TOKEN, SAMPLE_SETTINGS
from asyncllm.types.errors import EngineGenerateError
from asyncllm.worker.logits_processors import MaskSource, process_logits
from asyncllm.worker.messages import SequenceInput, SequenceResult, TokenLogprobs
from asyncllm.worker.pooled_states import pooled_results

_GREEDY = (0, 0, 0, 0.0, 1.0, 0.0, 0)
_NOTHING_SAMPLED = "no token can be drawn: the logits are not finite, or all are banned"
_SAMPLED_TOKEN = -1  # in a `_LogprobQuery`: whichever token the row samples
_LOGPROB_ROWS_AT_ONCE = 32  # bounds the temporary tensors of a long prompt's logprobs


class _LogprobQuery(NamedTuple):
    row: int
    token: int
    top: int


class SampledStep(NamedTuple):
    """A step's results on their way to the host.

    They travel as one array of int32s: a token for each logit row, then the pooled states, then the logprobs.
    """

    inputs: Sequence[SequenceInput]
    rows: int
    pooled_rows: int
    queries: Sequence[_LogprobQuery]
    unsampled: dict[int, SequenceResult]  # by row, for those whose sampled token must be ignored
    hidden_size: int
    download: Download
    kernel_seconds: float

    def results(self) -> list[SequenceResult]:
        """Blocks until the device is done."""
        if self.download.fence:
            self.download.fence.synchronize()
        values, pooled_end = self.download.read(), self.rows + self.pooled_rows * self.hidden_size
        tokens, logprobs = values[: self.rows].tolist(), {}
        pooled = pooled_results(self.inputs, values[self.rows : pooled_end], self.hidden_size)
        if self.queries:
            lines = zip(self.queries, np.split(values[pooled_end:], len(self.queries)), strict=True)
            logprobs = {query.row: _read_logprobs(line, query.top) for query, line in lines}
        results, row = [], 0
        for one in self.inputs:
            first, row = row, row + one.logit_rows
            if one.drafted:
                results.append(self._verify(one, first, tokens, logprobs))
                continue
            of_prompt = [logprobs[first + index] for index in range(len(one.prompt_targets))] if logprobs else ()
            if one.pooled:
                results.append(next(pooled))
            elif one.sample and row - 1 in self.unsampled:
                results.append(self.unsampled[row - 1]._replace(prompt_logprobs=of_prompt))
            elif NO_TOKEN in tokens[first:row]:
                results.append(SequenceResult(error=EngineGenerateError(_NOTHING_SAMPLED)))
            elif one.sample:
                results.append(SequenceResult(tokens[row - 1], logprobs.get(row - 1), of_prompt))
            else:
                results.append(SequenceResult(prompt_logprobs=of_prompt))
        return results

    def _verify(
        self, one: SequenceInput, first: int, tokens: list[int], logprobs: dict[int, TokenLogprobs]
    ) -> SequenceResult:
        """Accept tokens up to the first that differs from its guess. The rows after it had the wrong input.

        A row that could not be sampled ends the run too. The scheduler will run it again, as a step's first row.
        """
        run = []
        for row, guess in enumerate((*one.tokens[1:], None), first):
            if tokens[row] == NO_TOKEN or row in self.unsampled:
                break
            run.append(SequenceResult(tokens[row], logprobs.get(row)))
            if tokens[row] != guess:
                break
        if run:
            return run[0]._replace(accepted=run[1:])
        return SequenceResult(mask_was_late=first in self.unsampled and self.unsampled[first].mask_was_late)


class Sampler:
    def __init__(self, ops: Ops, vocab_size: int, sampled: Tensor, logits: Tensor, masks: MaskSource) -> None:
        """Tokens are left in `sampled`, where the next step finds them without a trip to the host."""
        self._ops = ops
        self._vocab_size = vocab_size
        self._masks = masks
        settings = sampled.new_empty(len(sampled), SAMPLE_SETTINGS.itemsize // 4)
        # Slicing a tensor is slow, and a few row counts come up again and again.
        self._first_rows = cache(lambda rows: (logits[:rows], settings[:rows], sampled[:rows]))

    def sample(self, inputs: Sequence[SequenceInput], states: Tensor) -> SampledStep:
        settings: list[tuple[Any, ...]] = []  # for each logit row
        queries: list[_LogprobQuery] = []
        processed: dict[int, SequenceInput] = {}
        pooled_rows = 0
        for one in inputs:
            first = len(settings)
            pooled_rows += len(one.pooled)
            if one.prompt_targets:
                top = self._top(one.prompt_top)
                queries += [_LogprobQuery(row, token, top) for row, token in enumerate(one.prompt_targets, first)]
                settings += [_GREEDY] * len(one.prompt_targets)
            if spec := one.sample:
                end, top_k = one.start + len(one.tokens), min(max(spec.top_k, 0), self._vocab_size)
                if spec.changes_logits:
                    processed[len(settings)] = one
                for position in range(end - one.drafted, end + 1):
                    if spec.logprobs is not None:
                        queries.append(_LogprobQuery(len(settings), _SAMPLED_TOKEN, self._top(spec.logprobs)))
                    settings.append((spec.seed, position, top_k, spec.temperature, spec.top_p, spec.min_p, 0))

        logits, device_settings, sampled = self._first_rows(len(settings))
        if queries:  # logprobs are those of the raw logits, so copy these before they are changed
            rows, tokens, _ = self._upload(np.array(queries, np.int64).T.copy())
            raw = logits[rows]
        unsampled = process_logits(logits, processed, self._masks, self._upload) if processed else {}
        kernel_seconds = 0.0
        if settings:
            packed = np.array(settings, SAMPLE_SETTINGS).view(np.int32).reshape(len(settings), -1)
            self._ops.upload(packed, device_settings)
            began = time.monotonic()
            self._ops.sample(logits, device_settings, sampled)
            kernel_seconds = time.monotonic() - began
        results = [sampled]
        if pooled_rows:
            results.append(states[len(settings) :][:pooled_rows].float().view(torch.int32).flatten())
        if queries:
            tokens = torch.where(tokens == _SAMPLED_TOKEN, sampled[rows].clamp(min=0), tokens)
            top = max(query.top for query in queries)
            parts = zip(raw.split(_LOGPROB_ROWS_AT_ONCE), tokens.split(_LOGPROB_ROWS_AT_ONCE), strict=True)
            results += [self._logprobs(part, part_tokens, top).flatten() for part, part_tokens in parts]
        download = self._ops.download(torch.cat(results) if len(results) > 1 else sampled)
        rows = len(settings), pooled_rows
        return SampledStep(inputs, *rows, queries, unsampled, states.shape[1], download, kernel_seconds)

    def _logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Tensor:
        """A line of int32s for each row: token, rank, logprob, then the best tokens and their logprobs."""
        tokens = tokens[:, None]
        # How `topk` breaks ties depends on the batch size. So it gets keys with no ties: each logit as an integer
        # of the same order in the high half, and the token's id in the low half, where the lower id wins.
        bits = (logits + 0.0).view(torch.int32)
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
        keys -= torch.arange(self._vocab_size, device=logits.device)
        ranks = (keys >= keys.gather(1, tokens)).sum(1, keepdim=True)
        best = keys.topk(top).indices
        self._ops.log_softmax(logits)
        logprobs = logits.view(torch.int32)
        return torch.cat([tokens, ranks, logprobs.gather(1, tokens), best, logprobs.gather(1, best)], 1).int()

    def _top(self, wanted: int) -> int:
        return self._vocab_size if wanted < 0 else min(wanted, self._vocab_size)

    def _upload(self, values: npt.NDArray[Any]) -> Tensor:
        out = torch.empty_like(torch.from_numpy(values), device=self._ops.device)
        self._ops.upload(values, out)
        return out


def _read_logprobs(line: npt.NDArray[np.int32], top: int) -> TokenLogprobs:
    best, logprobs = line[3:].reshape(2, -1)[:, :top]
    logprob = float(line[2:3].view(np.float32)[0])
    return TokenLogprobs(int(line[0]), logprob, int(line[1]), best.tolist(), logprobs.view(np.float32).tolist())
