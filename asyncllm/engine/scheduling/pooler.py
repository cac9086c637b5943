"""Turns one prompt's hidden states into its embedding, as its steps complete."""

import numpy as np
import numpy.typing as npt

from asyncllm.types.pooling_params import PoolingParams


class Pooler:
    def __init__(self, params: PoolingParams) -> None:
        """`params` must be complete: the checkpoint's defaults have been filled in."""
        self.params = params
        self.needs_every_row = params.pooling_type == "MEAN"
        self._total: npt.NDArray[np.float64] | None = None
        self._rows = 0

    def add(self, states: npt.NDArray[np.float32]) -> None:
        for state in states:  # one at a time, so that the sum doesn't depend on where the steps were cut
            self._total = state.astype(np.float64) if self._total is None else self._total + state
        self._rows += len(states)

    def clear(self) -> None:
        self._total, self._rows = None, 0

    def result(self) -> npt.NDArray[np.float32]:
        assert self._total is not None
        vector = self._total[: self.params.dimensions] / self._rows
        if self.params.use_activation:
            vector /= max(float(np.sqrt(np.square(vector).sum())), 1e-12)
        return vector.astype(np.float32)
