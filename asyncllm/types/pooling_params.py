"""Embeddings: how a prompt's final hidden states become one vector."""

from dataclasses import dataclass
from typing import Literal

from asyncllm.types.sampling_params import check_integer, invalid


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to pool. A field that is None follows the checkpoint's sentence-transformers files.

    Without those files, the vector is the last token's state, scaled to length 1.
    """

    pooling_type: Literal["LAST", "MEAN"] | None = None  # the last token's state, or the mean over all
    dimensions: int | None = None  # truncate the vector, for a model that was trained for that (Matryoshka)
    use_activation: bool | None = None  # scale to length 1
    task: Literal["embed"] | None = None

    # Both apply to the local prefix cache and to every store.
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        if self.pooling_type not in (None, "LAST", "MEAN"):
            raise invalid("pooling_type", "LAST or MEAN", self.pooling_type)
        if self.task not in (None, "embed"):
            raise invalid("task", "embed", self.task)
        for name in ("use_activation", "skip_reading_prefix_cache", "skip_writing_prefix_cache"):
            if not isinstance(getattr(self, name), bool | None):
                raise invalid(name, "true or false", getattr(self, name))
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1, 2**31 - 1)
