"""How often a source of guesses has lately been right."""

PRIOR_WEIGHT = 4  # the rate that is assumed at first counts as this many guesses


class HitRate:
    __slots__ = ("_decay", "_tries", "value")

    def __init__(self, prior: float, decay: float = 0.95) -> None:
        """Older guesses count for less, by `decay` with each new one, because a text may change its manner."""
        self.value, self._decay, self._tries = prior, decay, float(PRIOR_WEIGHT)

    def add(self, is_hit: bool) -> None:
        self._tries = self._tries * self._decay + 1
        self.value += (is_hit - self.value) / self._tries
