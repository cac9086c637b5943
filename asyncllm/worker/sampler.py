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
from asyncllm.worker.logits_processors import edit_logits
from asyncllm.worker.messages import SampleSpec, SequenceInput, SequenceResult, TokenLogprobs

_GREEDY = (0, 0, 0, 0.0, 1.0, 0.0, 0)
_NOTHING_DRAWN = "no token can be drawn: the logits are not finite, or all are banned"
_DRAWN = -1  # as a token to score: the one that the row draws
_SCORED_AT_ONCE = 32  # bounds the temporary tensors of a long prompt's logprobs


class _Scoring(NamedTuple):
    row: int
    token: int
    top: int


class Sampled(NamedTuple):
    """A step's results on their way to the host: a token for each logit row, the pooled states, then the scores."""

    works: Sequence[SequenceInput]
    rows: int
    scorings: Sequence[_Scoring]
    undrawn: dict[int, SequenceResult]  # by row
    hidden_size: int
    download: Download
    draw_seconds: float

    def outcomes(self) -> list[SequenceResult]:
        if self.download.fence:
            self.download.fence.synchronize()
        values = self.download.read()
        tokens, scores, states = values[: self.rows].tolist(), {}, values[self.rows :]
        if self.scorings:
            pooled = sum(work.pooled for work in self.works) * self.hidden_size
            table = np.split(states[pooled:], len(self.scorings))
            scores = {one.row: _read_score(line, one.top) for one, line in zip(self.scorings, table, strict=True)}
        outcomes, row = [], 0
        for work in self.works:
            first, row = row, row + work.logit_rows
            if work.drafted:
                outcomes.append(self._verify(work, first, tokens, scores))
                continue
            prompt_scores = [scores[scored] for scored in range(first, first + len(work.scored))] if scores else ()
            own_states = None
            if work.pooled:
                own_states, states = np.split(states, [work.pooled * self.hidden_size])
                own_states = own_states.view(np.float32).reshape(work.pooled, self.hidden_size)
            if work.draw and row - 1 in self.undrawn:
                outcomes.append(self.undrawn[row - 1]._replace(prompt_scores=prompt_scores))
            elif NO_TOKEN in tokens[first:row]:
                outcomes.append(SequenceResult(error=EngineGenerateError(_NOTHING_DRAWN)))
            elif work.draw:
                outcomes.append(SequenceResult(tokens[row - 1], scores.get(row - 1), prompt_scores, None, own_states))
            else:
                outcomes.append(SequenceResult(prompt_scores=prompt_scores, states=own_states))
        return outcomes

    def _verify(
        self, work: SequenceInput, first: int, tokens: list[int], scores: dict[int, TokenLogprobs]
    ) -> SequenceResult:
        """A row's draw counts if each row before it drew the next one's guess. One that failed will come again."""
        run = []
        for row, guess in enumerate((*work.tokens[1:], None), first):
            if tokens[row] == NO_TOKEN or row in self.undrawn:
                break
            run.append(SequenceResult(tokens[row], scores.get(row)))
            if tokens[row] != guess:
                break
        return run[0]._replace(accepted=run[1:]) if run else SequenceResult()


class Sampler:
    def __init__(self, ops: Ops, vocab_size: int, drawn: Tensor, logits: Tensor) -> None:
        """Tokens are left in `drawn`, where the next step finds them without a trip to the host."""
        self._ops = ops
        self._vocab_size = vocab_size
        settings = drawn.new_empty(len(drawn), SAMPLE_SETTINGS.itemsize // 4)
        self._first_rows = cache(lambda rows: (logits[:rows], settings[:rows], drawn[:rows]))  # slicing is slow

    def sample(self, works: Sequence[SequenceInput], states: Tensor) -> Sampled:
        settings: list[tuple[Any, ...]] = []
        scorings: list[_Scoring] = []
        edited: dict[int, SampleSpec] = {}
        pooled: list[Tensor] = []
        for work in works:
            first = len(settings)
            if work.scored or work.pooled:
                top = self._top(work.scored_top)
                scorings += [_Scoring(row, token, top) for row, token in enumerate(work.scored, first)]
                settings += [_GREEDY] * (work.logit_rows - (work.draw is not None))
            if work.pooled:
                pooled.append(states[first : first + work.pooled].float().view(torch.int32).flatten())
            if draw := work.draw:
                params, end = draw.params, work.start + len(work.tokens)
                top_k = min(max(params.top_k, 0), self._vocab_size)
                for position in range(end - work.drafted, end + 1):
                    if params.logprobs is not None:
                        scorings.append(_Scoring(len(settings), _DRAWN, self._top(params.logprobs)))
                    if draw.has_edits:
                        edited[len(settings)] = draw
                    settings.append((draw.seed, position, top_k, params.temperature, params.top_p, params.min_p, 0))

        logits, device_settings, drawn = self._first_rows(len(settings))
        if scorings:
            rows, tokens, _ = self._upload(np.array(scorings, np.int64).T.copy())
            unedited = logits[rows]
        undrawn = edit_logits(logits, edited, self._upload) if edited else {}
        drawing = 0.0
        if settings:
            self._ops.upload(
                np.array(settings, SAMPLE_SETTINGS).view(np.int32).reshape(len(settings), -1), device_settings
            )
            began = time.monotonic()
            self._ops.sample(logits, device_settings, drawn)
            drawing = time.monotonic() - began
        results = [drawn, *pooled]
        if scorings:
            tokens = torch.where(tokens == _DRAWN, drawn[rows].clamp(min=0), tokens)
            top = max(scoring.top for scoring in scorings)
            parts = zip(unedited.split(_SCORED_AT_ONCE), tokens.split(_SCORED_AT_ONCE), strict=True)
            results += [self._score(part, part_tokens, top).flatten() for part, part_tokens in parts]
        download = self._ops.download(torch.cat(results) if len(results) > 1 else drawn)
        return Sampled(works, len(settings), scorings, undrawn, states.shape[1], download, drawing)

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> Tensor:
        """A line of int32s for each row: token, rank, logprob, then the best tokens and their logprobs."""
        tokens = tokens[:, None]
        # Distinct keys in the order of the logits, lower ids first: `topk` would break ties by batch size.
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


def _read_score(line: npt.NDArray[np.int32], top: int) -> TokenLogprobs:
    best, logprobs = line[3:].reshape(2, -1)[:, :top]
    logprob = float(line[2:3].view(np.float32)[0])
    return TokenLogprobs(int(line[0]), logprob, int(line[1]), best.tolist(), logprobs.view(np.float32).tolist())
