"""The arithmetic that a model needs, counted in multiply-adds. The scheduler's cost model predicts times from it."""

from typing import NamedTuple


class PartCost(NamedTuple):
    """What a mixer or a feed-forward part costs for one token."""

    per_token: int
    per_key: int = 0  # for each earlier token that it attends to
    window: int = 0  # the most tokens that it attends to; 0 for all
    expert_weights: int = 0  # all that its experts hold. `per_token` counts only those of the chosen ones


class ModelCost(NamedTuple):
    per_token: int  # in all layers together
    per_logit_row: int  # in the head
    per_key: tuple[tuple[int, int], ...]  # for each size of window: that size, and the cost of a key in those layers
    expert_weights: int = 0  # in all layers together
    chosen_share: float = 1  # the share of a layer's experts that one token chooses
    expert_weight_size: float = 1  # the bytes of an expert's weight, over those of one of the other weights
    state_size: float = 0  # the bytes of a sequence's recurrent state, over those of the weights that one row reads

    def weight_reads(self, rows: float) -> float:
        """How many times more bytes of weights a step of `rows` reads than a step of one row.

        An expert is read once if any row chooses it. Rows are taken to choose evenly, and each for itself.
        """
        if not self.expert_weights:
            return 1
        always = self.per_token + self.per_logit_row - self.chosen_share * self.expert_weights
        experts = self.expert_weights * self.expert_weight_size
        return float(always + experts * (1 - (1 - self.chosen_share) ** rows)) / (always + experts * self.chosen_share)
