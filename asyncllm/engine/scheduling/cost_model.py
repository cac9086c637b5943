"""A roofline model of a step's time, fitted to earlier steps. It is told their times, and reads no clock.

A step has two costs. It must read all the weights once, however few rows it has. And it must do its arithmetic, which
grows with the rows. The two overlap, so a step takes about the longer of them, and a little more when they are close.
The model is the 4-norm of the two times. Steps that only decode show the first, and long steps the second.

Of a model's experts, a step reads only those that its rows choose. So there the reading grows with the rows too, until
every expert is read, and it takes more rows for the arithmetic to be the longer of the two.

A model with recurrent layers also reads and writes each sequence's state, and writes a copy of it for each draft row.
That counts as more reading.

Two decisions rest on it: how much of a prompt to add to a step without making the decoding sequences stutter, and
whether draft tokens would pay. A simpler figure, `token_seconds`, sets how long to wait for a store instead of
computing. It is the best time per row among the recent long steps.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable
from statistics import median_low

from asyncllm.engine.scheduling.step import PrefillLimit
from asyncllm.models.cost import ModelCost
from asyncllm.ops.profile import DeviceProfile
from asyncllm.worker.messages import SequenceInput

LONG_STEP_ROWS = 128
MAX_STRETCH = 8  # a step with a prompt in it may take this many times as long as one that only decodes
# Drafts are tried again after steps without them have run for this many times the drafts' overhead.
DRAFT_RETRY_FACTOR = 100


class StepCostModel:
    def __init__(self, model: ModelCost, device: DeviceProfile) -> None:
        self._model, self._device = model, device
        self._saturating_rows = math.ceil(device.saturating_rows * model.weight_reads(math.inf))
        # Noise only ever makes a step slower, so both speeds are the best of the recent ones.
        self._flop_seconds = 1 / device.peak_flops
        self._recent_flop_seconds: deque[float] = deque(maxlen=8)
        self.token_seconds = 2 * model.per_token * self._flop_seconds  # to compute one token of a prompt
        self._recent_token_seconds: deque[float] = deque(maxlen=8)
        self._weight_read_seconds: deque[float] = deque(maxlen=7)  # for the weights that a single row reads
        # Time that steps with drafts took beyond the prediction: the next step can't be queued behind them.
        self._draft_overheads = deque([0.0] * 5, maxlen=5)
        self._seconds_without_drafts = 0.0

    def record_step(self, inputs: Collection[SequenceInput], seconds: float) -> None:
        rows, flops = sum(len(one.tokens) for one in inputs), self._step_flops(inputs)
        if seconds <= 0:
            return
        if any(one.drafted for one in inputs):
            return self._record_draft_step(self._reads(len(inputs), rows - len(inputs)), flops, seconds)
        if rows >= LONG_STEP_ROWS:
            self._recent_token_seconds.append(seconds / rows)
            self.token_seconds = min(self._recent_token_seconds)
        if rows >= self._saturating_rows:
            self._recent_flop_seconds.append(seconds / flops)
            self._flop_seconds = min(self._recent_flop_seconds)
        if rows == len(inputs):  # it only decoded: take out the arithmetic, and the rest was reading the weights
            self._flop_seconds = min(self._flop_seconds, seconds / flops)
            reading = max(seconds**4 - (flops * self._flop_seconds) ** 4, 0) ** 0.25
            self._weight_read_seconds.append(reading / self._reads(rows))
        self._seconds_without_drafts += seconds
        if self._seconds_without_drafts > DRAFT_RETRY_FACTOR * max(self._draft_overheads):
            self._seconds_without_drafts = 0.0
            self._draft_overheads.append(0.0)

    def draft_slowdown(self, inputs: list[SequenceInput]) -> Callable[[int], float] | None:
        """How many times longer this decoding step would take, by the number of draft rows added. None if unknown."""
        if not self._weight_read_seconds:
            return None
        flops, overhead = self._step_flops(inputs), median_low(self._draft_overheads)
        reading, real = median_low(self._weight_read_seconds), len(inputs)

        def seconds(rows: int) -> float:
            return self._seconds(self._reads(real, rows), flops * (1 + rows / real), reading)

        plain = seconds(0)
        return lambda rows: (seconds(rows) + overhead) / plain

    def prefill_limit(self, decoding: Collection[int], joining: int) -> PrefillLimit | None:
        """Caps a step at MAX_STRETCH times one that only decodes, and that also holds the `joining` sequences."""
        if not self._weight_read_seconds:
            return None
        flops, step_rows = sum(self._flops(position, 1, 1) for position in decoding), len(decoding)
        reading, others = median_low(self._weight_read_seconds), joining - 1
        usual = self._seconds(self._reads(step_rows + others), flops + others * self._flops(0, 1, 1), reading)
        flops_left = MAX_STRETCH * usual / self._flop_seconds - flops if self._recent_flop_seconds else 0

        def limit(start: int, wanted: int, all_logits: bool) -> int:
            nonlocal flops_left, step_rows
            options = range(1, wanted + 1)
            rows = bisect_right(options, flops_left, key=lambda rows: self._flops(start, rows, rows * all_logits))
            if rows < wanted:  # round down to whole tiles, but keep the device busy so that the prompt does advance
                rows -= (step_rows + rows) % self._device.row_multiple
                rows = min(max(rows, self._saturating_rows + len(decoding) - step_rows, 0), wanted)
            flops_left -= self._flops(start, rows, rows * all_logits)
            step_rows += rows
            return rows

        return limit

    def _record_draft_step(self, reads: float, flops: float, seconds: float) -> None:
        reading = median_low(self._weight_read_seconds or [0.0])
        # While every step has drafts, only this can correct a time that was measured when the machine was busy.
        if (at_most := seconds / reads) < reading:
            self._weight_read_seconds.append(at_most)
        self._draft_overheads.append(max(seconds - self._seconds(reads, flops, reading), 0))

    def _reads(self, sequences: int, drafted: int = 0) -> float:
        """The bytes that a decoding step moves, over those of the weights that a single row reads."""
        return self._model.weight_reads(sequences + drafted) + self._model.state_size * (2 * sequences + drafted)

    def _seconds(self, reads: float, flops: float, weight_read_seconds: float) -> float:
        return float(((reads * weight_read_seconds) ** 4 + (flops * self._flop_seconds) ** 4) ** 0.25)

    def _step_flops(self, inputs: Iterable[SequenceInput]) -> float:
        return sum(self._flops(one.start, len(one.tokens), one.logit_rows) for one in inputs)

    def _flops(self, start: int, rows: int, logit_rows: int) -> float:
        per_row: float = self._model.per_token
        for window, per_key in self._model.per_key:
            per_row += per_key * min(start + rows / 2, window)
        return 2 * (rows * per_row + logit_rows * self._model.per_logit_row)
