"""Turns a step's logits into tokens and logprobs, on the device, with one copy to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.engine.edits import edit_logits
from asyncllm.engine.plan import Draw, Outcome, Score, Work
from asyncllm.ops.interface import DRAW_SETTINGS, NO_TOKEN, Download, Ops

_GREEDY = (0, 0, 0, 0.0, 1.0, 0.0, 0)
_DRAWN = -1  # as a token to score: the one that the row draws
_SCORED_AT_ONCE = 32  # bounds the temporary tensors of a long prompt's logprobs


class _Scoring(NamedTuple):
    row: int
    token: int
    top: int


class Sampled(NamedTuple):
    """A step's results on their way to the host: a token for each logit row, the pooled states, then the scores."""

    works: Sequence[Work]
    scorings: Sequence[_Scoring]
    failures: dict[int, str]  # by row
    hidden_size: int
    download: Download

    def outcomes(self) -> list[Outcome]:
        if self.download.fence:
            self.download.fence.synchronize()
        values = self.download.read()
        rows, pooled = sum(work.logit_rows for work in self.works), sum(work.pooled for work in self.works)
        tokens, scores_start = values[:rows].tolist(), rows + pooled * self.hidden_size
        states = values[rows:scores_start].view(np.float32).reshape(pooled, self.hidden_size)
        table = np.split(values[scores_start:], len(self.scorings)) if self.scorings else []
        scores = {one.row: _read_score(line, one.top) for one, line in zip(self.scorings, table, strict=True)}
        outcomes, row = [], 0
        for work in self.works:
            prompt_scores = [scores[scored] for scored in range(row, row + len(work.scored))]
            first, row = row, row + work.logit_rows
            own_states = None
            if work.pooled:
                own_states, states = states[: work.pooled], states[work.pooled :]
            if work.draw and row - 1 in self.failures:
                outcomes.append(Outcome(error=self.failures[row - 1]))
            elif NO_TOKEN in tokens[first:row]:
                outcomes.append(Outcome(error="no token can be drawn: the logits are not finite, or all are banned"))
            elif work.draw:
                outcomes.append(Outcome(tokens[row - 1], scores.get(row - 1), prompt_scores, states=own_states))
            else:
                outcomes.append(Outcome(prompt_scores=prompt_scores, states=own_states))
        return outcomes


class Sampler:
    def __init__(self, ops: Ops, vocab_size: int, drawn: Tensor) -> None:
        """Tokens are left in `drawn`, where the next step finds them without a trip to the host."""
        self._ops = ops
        self._vocab_size = vocab_size
        self._drawn = drawn

    def sample(self, works: Sequence[Work], states: Tensor, logits: Tensor) -> Sampled:
        settings: list[tuple[Any, ...]] = []
        scorings: list[_Scoring] = []
        draws: dict[int, Draw] = {}
        pooled: list[Tensor] = []
        for work in works:
            first, top = len(settings), self._top(work.scored_top)
            scorings += [_Scoring(row, token, top) for row, token in enumerate(work.scored, first)]
            settings += [_GREEDY] * (work.logit_rows - (work.draw is not None))
            if work.pooled:
                pooled.append(states[first : first + work.pooled].float().view(torch.int32).flatten())
            if draw := work.draw:
                params, position = draw.params, work.start + len(work.tokens)
                if params.logprobs is not None:
                    scorings.append(_Scoring(len(settings), _DRAWN, self._top(params.logprobs)))
                draws[len(settings)] = draw
                top_k = min(max(params.top_k, 0), self._vocab_size)
                settings.append((draw.seed, position, top_k, params.temperature, params.top_p, params.min_p, 0))

        logits, drawn = logits[: len(settings)], self._drawn[: len(settings)]
        if scorings:
            rows, tokens, _ = self._upload(np.array(scorings, np.int64).T.copy())
            unedited = logits[rows]
        failures = edit_logits(logits, draws, self._upload)
        if settings:
            self._ops.draw(logits, self._upload(np.array(settings, DRAW_SETTINGS).view(np.int32)).view(-1, 8), drawn)
        results = [drawn, *pooled]
        if scorings:
            tokens = torch.where(tokens == _DRAWN, drawn[rows].clamp(min=0), tokens)
            top = max(scoring.top for scoring in scorings)
            parts = zip(unedited.split(_SCORED_AT_ONCE), tokens.split(_SCORED_AT_ONCE), strict=True)
            results += [self._score(part, part_tokens, top).flatten() for part, part_tokens in parts]
        download = self._ops.download(torch.cat(results) if len(results) > 1 else drawn)
        return Sampled(works, scorings, failures, states.shape[1], download)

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


def _read_score(line: npt.NDArray[np.int32], top: int) -> Score:
    best, logprobs = line[3:].reshape(2, -1)[:, :top]
    logprob = float(line[2:3].view(np.float32)[0])
    return Score(int(line[0]), logprob, int(line[1]), best.tolist(), logprobs.view(np.float32).tolist())
