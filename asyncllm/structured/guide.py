"""The interface through which the scheduler and the sampler use a constraint, be it a grammar or a list of bad words.

It is apart from its implementations so that the scheduler can import it without threads, clocks or numpy.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from numpy import int32
    from numpy.typing import NDArray

# After its forward pass, a step waits at most this long for all of its masks together.
MASK_WAIT_SECONDS = 0.01


class Basis(IntEnum):
    """What a guess from a grammar rests on. Each kind has a hit rate of its own."""

    FORCED = 0  # the grammar allows no other text, but for whitespace
    LAST = 1  # the same, but a longer token may cover it together with the unknown text behind it
    COMMA = 2  # an object or an array goes on, though it could end
    END = 3  # a string or a number ends here, though it could go on


class Forecaster(Protocol):
    """Guesses the text that one answer's grammar is about to force. No call blocks."""

    def look_ahead(self) -> bool:
        """Start on a forecast if one is needed. True while it is worth waiting for; the engine is then woken."""

    def guesses(self) -> list[tuple[Basis, int]]:
        """The tokens that probably follow those that the guide has been given."""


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

    @property
    def forecaster(self) -> Forecaster | None: ...

    def room_for_drafts(self, most: int) -> int:
        """For how many guesses, up to `most`, it expects to have masks in time."""

    def ask(self, generated: Sequence[int]) -> None:
        """Start computing the next mask, and drop any draft. `generated` has the tokens since the last call."""

    def ask_draft(self, draft: Sequence[int]) -> None:
        """Also start on the mask that follows each guess. That leaves the guide where it is, and can't fail it."""

    def allowed(self, deadline: float) -> "list[NDArray[int32]]":
        """The mask that `ask` started and then the draft's, as far as they are ready by `deadline`.

        The draft's may end sooner, as at a guess that is not allowed. `deadline` is a `time.monotonic` value.
        """

    def close(self) -> None:
        """Free what the guide holds, once its answer has ended."""
