"""The arithmetic that a model needs, counted in multiply-adds. The scheduler's cost model predicts times from it."""

from typing import NamedTuple


class PartCost(NamedTuple):
    """What a mixer or a feed-forward part costs for one token."""

    per_token: int
    per_key: int = 0  # for each earlier token that it attends to
    window: int = 0  # the most tokens that it attends to; 0 for all


class ModelCost(NamedTuple):
    per_token: int  # in all layers together
    per_logit_row: int  # in the head
    per_key: tuple[tuple[int, int], ...]  # for each size of window: that size, and the cost of a key in those layers
