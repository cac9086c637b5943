"""The plain data that the scheduler hands to the runner, and gets back."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from asyncllm.engine.scheduling.token_counts import TokenCounts
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.sampling_params import SamplingParams

if TYPE_CHECKING:
    from numpy import float32, int32
    from numpy.typing import NDArray

# Stands for the token that the same sequence draws in the step just before, which may still be running.
PENDING_TOKEN = -1
# How long a step waits for its guides' masks, all together, once its forward pass is over.
MASK_WAIT_SECONDS = 0.01


class Guide(Protocol):
    """Holds one answer to a grammar. The runner calls `allowed`, which alone may block, and the loop the rest."""

    @property
    def is_late(self) -> bool:
        """Whether steps should go on without this answer for now. The engine is woken when that ends."""

    @property
    def is_stalled(self) -> bool:
        """Whether it is late, and may stay so for seconds."""

    def ask(self, generated: Sequence[int]) -> None:
        """Start on the mask that follows `generated`, which is what was drawn since the last call."""

    def allowed(self, deadline: float) -> "NDArray[int32] | None":
        """That mask, a bit for each token that may come next. None if it has not come by `deadline`."""

    def close(self) -> None:
        """The answer has ended."""


class SampleSpec(NamedTuple):
    """How to pick a sequence's next token."""

    params: SamplingParams
    seed: int  # 0 to 2**64 - 1
    banned: Sequence[int] = ()  # stop tokens, while short of min_tokens
    tally: TokenCounts | None = None  # only with a penalty
    guide: Guide | None = None

    @property
    def has_edits(self) -> bool:
        """Whether `edit_logits` has anything to do for it."""
        params = self.params
        return bool(self.banned or self.tally or self.guide or params.logit_bias or params.allowed_token_ids)


class SequenceInput(NamedTuple):
    """Consecutive rows of one sequence. The runner reads it on another thread, so nothing that it uses may change."""

    sequence_id: int
    tokens: Sequence[int]  # the first may be PENDING_TOKEN
    start: int  # the position of the first row
    blocks: "array[int]"  # typecode "i"; covers every position up to the last row's, and may yet grow
    draw: SampleSpec | None  # set when the last row ends the sequence
    # For prompt logprobs: the token that follows each row, for every row that does not draw.
    scored: Sequence[int] = ()
    scored_top: int = 0  # how many best tokens to report beside each; -1 for all
    pooled: int = 0  # how many of its last rows' final hidden states are wanted
    adapter_slot: int | None = None
    drafted: int = 0  # how many of its last tokens are guesses. Their rows draw too, as does the row before them

    @property
    def logit_rows(self) -> int:
        return max(len(self.scored) + self.drafted + (self.draw is not None), self.pooled)


class TokenLogprobs(NamedTuple):
    """A token's logprob and rank (from 1) before any penalty or filter, and the best tokens, best first."""

    token: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class SequenceResult(NamedTuple):
    """What came of one `SequenceInput`."""

    token: int | None = None
    score: TokenLogprobs | None = None  # of `token`, if its params ask for logprobs
    prompt_scores: Sequence[TokenLogprobs] = ()
    error: EngineGenerateError | None = None  # this sequence could not be sampled; the others are unaffected
    states: "NDArray[float32] | None" = None  # of the pooled rows
    accepted: "Sequence[SequenceResult]" = ()  # what the drafted rows drew, for as long as each one's guess was right
    is_deferred: bool = False  # its guide's mask was late, so the last row must come again
