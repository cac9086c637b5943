"""Reduces one prompt's hidden states to a single vector, as its steps complete."""

import numpy as np
import numpy.typing as npt


class Pooler:
    def __init__(self, positions: range, takes_max: bool = False) -> None:
        """It takes each element's mean or maximum over the states at `positions`, which may be just one."""
        self.positions = positions
        self._takes_max = takes_max
        self._total: npt.NDArray[np.float64] | None = None

    def rows_among(self, start: int, end: int) -> range:
        """Which of the rows from position `start` to `end` it needs, counted from `start`."""
        return range(max(self.positions.start, start) - start, min(self.positions.stop, end) - start)

    def add(self, states: npt.NDArray[np.float32]) -> None:
        # numpy adds rows in order. With the total as the first row, a sum doesn't depend on where the steps were cut.
        rows = states if self._total is None else np.concatenate([self._total[None], states])
        self._total = (np.maximum if self._takes_max else np.add).reduce(rows, dtype=np.float64)

    def clear(self) -> None:
        self._total = None

    def result(self) -> npt.NDArray[np.float64]:
        assert self._total is not None
        return self._total / (1 if self._takes_max else len(self.positions))
