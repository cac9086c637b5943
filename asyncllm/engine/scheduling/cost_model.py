"""How long steps take, learnt from those that have run. It is told their times, and reads no clock.

A step's effort is its count of multiply-adds. It takes the longer of a floor, which is mostly reading the weights,
and its effort at full speed; a little more where the two are close.
"""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from statistics import median_low

import torch

from asyncllm.models.config import ModelConfig
from asyncllm.models.weights import matrix_elements
from asyncllm.ops.cpu.host import usable_cores
from asyncllm.worker.messages import SequenceInput

# Until a step has been timed, the device is taken to be as fast as any of its kind.
CORE_FLOPS = 110e9  # with AVX2
AVX512_SPEEDUP, INT8_SPEEDUP = 2, 2.2
GPU_FLOPS = 1e15
LONG_STEP_ROWS = 128
# A shorter step says nothing of the full speed, and a prompt is never cut shorter.
BUSY_ROWS = {"cpu": 12, "cuda": 512}
TILE_ROWS = 6  # matmuls are fastest in multiples of this
STRETCH = 8  # a step that has a prompt may take this many times the streams' usual one
PATIENCE = 100  # drafts that were slow are tried again after this many times the time that they lost


class StepCostModel:
    def __init__(self, config: ModelConfig, device_type: str, quantized: bool = False) -> None:
        self._head = config.vocab_size * config.hidden_size
        self._row = matrix_elements(config) - (1 if config.tied_embeddings else 2) * self._head
        key = 2 * config.heads * config.head_size
        self._keys = [(window or config.max_positions, key * n) for window, n in Counter(config.windows).items()]
        self._busy_rows = BUSY_ROWS[device_type]

        self._effort_seconds = 2 / (_cpu_flops(quantized) if device_type == "cpu" else GPU_FLOPS)
        self._busy_steps: deque[float] = deque(maxlen=8)
        # Of a prompt's token. It errs on the short side, because waits for a store are measured by it.
        self.token_seconds = self._row * self._effort_seconds
        self._long_steps: deque[float] = deque(maxlen=8)
        self._floors: deque[float] = deque(maxlen=7)
        # What steps with drafts took beyond their effort: they stall the pipeline, and on a GPU they have no graph.
        self._tolls = deque([0.0] * 5, maxlen=5)
        self._seconds_undrafted = 0.0

    def stepped(self, works: Collection[SequenceInput], seconds: float) -> None:
        rows, effort = sum(len(work.tokens) for work in works), self._effort_of(works)
        if seconds <= 0:
            return
        if any(work.drafted for work in works):
            return self._drafted(effort, seconds)
        if rows >= LONG_STEP_ROWS:
            self._long_steps.append(seconds / rows)
            self.token_seconds = min(self._long_steps)
        if rows >= self._busy_rows:
            self._busy_steps.append(seconds / effort)
            self._effort_seconds = min(self._busy_steps)
        if rows == len(works):
            self._effort_seconds = min(self._effort_seconds, seconds / effort)
            self._floors.append(max(seconds**4 - (effort * self._effort_seconds) ** 4, 0) ** 0.25)
        self._seconds_undrafted += seconds
        if self._seconds_undrafted > PATIENCE * max(self._tolls):
            self._seconds_undrafted = 0.0
            self._tolls.append(0.0)

    def slowdown(self, works: list[SequenceInput]) -> Callable[[int], float] | None:
        """How many times longer a step of streams would take with that many drafted rows."""
        if not self._floors:
            return None
        effort, floor, toll = self._effort_of(works), median_low(self._floors), median_low(self._tolls)
        plain = self._seconds(effort, floor)
        return lambda rows: (self._seconds(effort * (1 + rows / len(works)), floor) + toll) / plain

    def cutter(self, streams: Collection[int], joining: int) -> Callable[[int, int, bool], int] | None:
        """The scheduler's `Pacer`. A crowd of prompts gets longer steps, as its own streams will soon make them."""
        if not self._floors:
            return None
        effort, rows_so_far = sum(self._effort(position, 1, 1) for position in streams), len(streams)
        usual = self._seconds(effort + (joining - 1) * self._effort(0, 1, 1), median_low(self._floors))
        left = STRETCH * usual / self._effort_seconds - effort if self._busy_steps else 0

        def cut(start: int, wanted: int, scored: bool) -> int:
            nonlocal left, rows_so_far
            rows = bisect_right(range(1, wanted + 1), left, key=lambda rows: self._effort(start, rows, rows * scored))
            if rows < wanted:
                rows -= (rows_so_far + rows) % TILE_ROWS
                rows = min(max(rows, self._busy_rows + len(streams) - rows_so_far, 0), wanted)
            left -= self._effort(start, rows, rows * scored)
            rows_so_far += rows
            return rows

        return cut

    def _drafted(self, effort: float, seconds: float) -> None:
        floor = median_low(self._floors or [0.0])
        if seconds < floor:  # else one that was timed on a busy machine would last for as long as drafts do
            self._floors.append(seconds)
        self._tolls.append(max(seconds - self._seconds(effort, floor), 0))

    def _seconds(self, effort: float, floor: float) -> float:
        return float((floor**4 + (effort * self._effort_seconds) ** 4) ** 0.25)

    def _effort_of(self, works: Iterable[SequenceInput]) -> float:
        return sum(self._effort(work.start, len(work.tokens), work.logit_rows) for work in works)

    def _effort(self, start: int, rows: int, logit_rows: int) -> float:
        row: float = self._row
        for window, key in self._keys:
            row += key * min(start + rows / 2, window)
        return rows * row + logit_rows * self._head


def _cpu_flops(quantized: bool) -> float:
    flops = CORE_FLOPS * usable_cores() * (INT8_SPEEDUP if quantized else 1)
    return flops * (AVX512_SPEEDUP if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1)
