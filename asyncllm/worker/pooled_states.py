"""Deals a step's pooled hidden states out to their sequences."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncllm.types.errors import EngineGenerateError
from asyncllm.worker.messages import SequenceInput, SequenceResult


def pooled_results(inputs: Sequence[SequenceInput], values: npt.NDArray[Any], width: int) -> Iterator[SequenceResult]:
    """Yields a result for each input that has pooled rows. `values` has the bits of their states, in float32."""
    states, end = values.view(np.float32).reshape(-1, width), 0
    for one in inputs:
        if one.pooled:
            first, end = end, end + len(one.pooled)
            if np.isfinite(own := states[first:end]).all():
                yield SequenceResult(states=own)
            else:
                yield SequenceResult(error=EngineGenerateError("the model's hidden states are not finite"))
