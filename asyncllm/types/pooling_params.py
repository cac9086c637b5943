"""Embeddings and scores: how a prompt's final hidden states become one vector."""

from dataclasses import dataclass
from typing import Literal, get_args

from asyncllm.types.sampling_params import check_integer, invalid

# The last token's state, the first token's, or each element's mean or maximum over all tokens.
PoolingType = Literal["LAST", "MEAN", "CLS", "MAX"]
PoolingTask = Literal["embed", "classify"]


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to pool. A field that is None follows the checkpoint's sentence-transformers files.

    Without those files, the vector is a decoder's last state or an encoder's mean, scaled to length 1.
    """

    pooling_type: PoolingType | None = None
    dimensions: int | None = None  # truncate the vector, for a model that was trained for that (Matryoshka)
    use_activation: bool | None = None  # scale an embedding to length 1, or turn a classifier's logits into scores
    task: PoolingTask | None = None  # None is "classify" for a classifier, and "embed" for any other model
    prompt_name: str | None = None  # which of the checkpoint's prompts goes before a text, such as "query"

    # Both apply to the local prefix cache and to every store.
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        if self.pooling_type not in (None, *get_args(PoolingType)):
            raise invalid("pooling_type", "LAST, MEAN, CLS or MAX", self.pooling_type)
        if self.task not in (None, *get_args(PoolingTask)):
            raise invalid("task", "embed or classify", self.task)
        if not isinstance(self.prompt_name, str | None):
            raise invalid("prompt_name", "a string", self.prompt_name)
        for name in ("use_activation", "skip_reading_prefix_cache", "skip_writing_prefix_cache"):
            if not isinstance(getattr(self, name), bool | None):
                raise invalid(name, "true or false", getattr(self, name))
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1, 2**31 - 1)
