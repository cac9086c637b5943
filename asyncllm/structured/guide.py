"""What the engine needs of a constraint on an answer, such as a grammar or a list of bad words."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from numpy import int32
    from numpy.typing import NDArray

# How long a step waits for its masks, all together, once its forward pass is over.
MASK_WAIT_SECONDS = 0.01


class Guide(Protocol):
    """Says which tokens one answer may take next. The mask is computed while the model's step runs.

    The sampler's thread calls `allowed`, which is the only call that may block. The event loop makes the others.
    """

    @property
    def is_late(self) -> bool:
        """Whether steps should go on without this answer until its mask has come. The engine is then woken."""

    @property
    def is_stalled(self) -> bool:
        """Whether the mask is late, and may be seconds away."""

    def ask(self, generated: Sequence[int]) -> None:
        """Start on the next mask. `generated` has the tokens that were sampled since the last call."""

    def allowed(self, deadline: float) -> "NDArray[int32] | None":
        """That mask, with a bit for each token. None if it has not come by `deadline`."""

    def close(self) -> None:
        """The answer has ended."""
