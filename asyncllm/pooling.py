"""Embeddings: how a prompt's final hidden states become one vector."""

from dataclasses import dataclass
from typing import Literal

from asyncllm.sampling_params import check_integer, invalid


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    pooling_type: Literal["LAST", "MEAN"] = "LAST"  # the last token's state, or the mean over all
    dimensions: int | None = None  # keep only the first so many, for a model that was trained for that
    use_activation: bool | None = True  # scale to length 1; None is true
    task: Literal["embed"] | None = None

    def __post_init__(self) -> None:
        if self.pooling_type not in ("LAST", "MEAN"):
            raise invalid("pooling_type", "LAST or MEAN", self.pooling_type)
        if self.task not in (None, "embed"):
            raise invalid("task", "embed", self.task)
        if not isinstance(self.use_activation, bool | None):
            raise invalid("use_activation", "true or false", self.use_activation)
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1, 2**31 - 1)
