"""The interface through which the scheduler and the sampler use a constraint, be it a grammar or a list of bad words.

It is apart from its implementations so that the scheduler can import it without threads, clocks or numpy.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from numpy import int32
    from numpy.typing import NDArray

# After its forward pass, a step waits at most this long for all of its masks together.
MASK_WAIT_SECONDS = 0.01


class Guide(Protocol):
    """Says which tokens one answer may take next. Each mask is computed while the model's forward pass runs.

    The sampler's thread calls `allowed`, which is the only method that may block. The event loop calls the others.
    """

    @property
    def is_late(self) -> bool:
        """Whether this answer should be left out of steps until its mask is ready. The guide then wakes the engine."""

    @property
    def is_stalled(self) -> bool:
        """Whether the mask is late and may take seconds, so that the answer should give way to waiting requests."""

    def ask(self, generated: Sequence[int]) -> None:
        """Start computing the next mask. `generated` has the tokens that were sampled since the last call."""

    def allowed(self, deadline: float) -> "NDArray[int32] | None":
        """The mask that `ask` started, or None if it is not ready by `deadline`, which is a `time.monotonic` value."""

    def close(self) -> None:
        """Free what the guide holds, once its answer has ended."""
