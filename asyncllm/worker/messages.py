"""What the engine sends to an executor, and what it gets back. All of it is plain data that can be pickled."""

from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from asyncllm.ops.state_plan import StatePlan
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.sampling_params import SamplingParams

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

# Stands for the token that the same sequence samples in the previous step, which may still be running.
PENDING_TOKEN = -1


class Penalties(NamedTuple):
    repetition: float
    frequency: float
    presence: float
    tokens: "array[int]"  # each distinct token of the prompt and the answer
    counts: "array[int]"  # how often the answer has each of them


class SampleSpec(NamedTuple):
    """How to pick a sequence's next token."""

    seed: int  # 0 to 2**64 - 1
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    logprobs: int | None  # how many of the best tokens to report; -1 for all
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    is_guided: bool = False  # the sampler must fetch a mask of the allowed tokens from its `MaskSource`
    banned: Sequence[int] = ()  # the model's suppressed tokens, and the stop tokens until there are min_tokens
    penalties: Penalties | None = None

    @classmethod
    def of(cls, params: SamplingParams, seed: int, is_guided: bool = False) -> Self:
        filters = params.temperature, params.top_k, params.top_p, params.min_p
        return cls(seed, *filters, params.logprobs, params.logit_bias, params.allowed_token_ids, is_guided)

    @property
    def changes_logits(self) -> bool:
        return bool(self.banned or self.penalties or self.is_guided or self.logit_bias or self.allowed_token_ids)


class Guess(NamedTuple):
    """A token that the draft model has drawn."""

    token: int
    confidence: int  # the probability that it gave the token, in whole tenths from 0 to 9


class GuessPlan(NamedTuple):
    """How far the draft model guesses on from the tokens that a step gives."""

    most: int
    hit_rates: Sequence[float]  # how often a guess is right, by its confidence
    least_chance: float  # it stops once the chance that all its guesses are right falls below this
    quoted: Sequence[int] = ()  # if the step gives just these tokens, a quote goes on from them, so it need not guess


class DraftInput(NamedTuple):
    """The draft model must compute a sequence's rows too."""

    backlog: Sequence[int]  # the tokens just before those rows, of which it has no KV yet
    guessing: GuessPlan | None = None


class SequenceInput(NamedTuple):
    """One sequence's consecutive rows in a step. It is read on another thread, so what it uses must not change."""

    sequence_id: int
    tokens: Sequence[int]  # the first may be PENDING_TOKEN
    start: int  # the position of the first row
    blocks: "array[int]"  # the block table, up to the last row at least. Entries may be appended meanwhile
    sample: SampleSpec | None  # set when the last row is the sequence's last, so that a token follows it
    prompt_targets: Sequence[int] = ()  # for prompt logprobs: the token that follows each row that does not sample
    prompt_top: int = 0  # how many of the best tokens to report beside each of those; -1 for all
    pooled: Sequence[int] = ()  # for embeddings: the rows, counted from 0, that must return their final hidden states
    adapter_slot: int | None = None
    drafted: int = 0  # how many of the last tokens are guesses. Their rows sample too, as does the row before them
    other_blocks: "Sequence[array[int]]" = ()  # the tables of the cache groups after the first
    state: StatePlan | None = None  # in a model with recurrent layers
    for_draft_model: DraftInput | None = None
    second_text_tokens: int = 0  # as in `Prompt`

    @property
    def logit_rows(self) -> int:
        return len(self.prompt_targets) + self.drafted + (self.sample is not None)


class TokenLogprobs(NamedTuple):
    """A token's logprob and rank (from 1) before any penalty or filter, and the best tokens, best first."""

    token: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class SequenceResult(NamedTuple):
    """The answer to one `SequenceInput`."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None  # of `token`, if they were asked for
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    error: EngineGenerateError | None = None  # this sequence could not be sampled; the others are unaffected
    states: "NDArray[float32] | None" = None  # of the pooled rows
    accepted: "Sequence[SequenceResult]" = ()  # a further token for each leading guess of the draft that was right
    mask_was_late: bool = False  # the mask was late, so nothing was sampled and the sampling row must run again


class DraftReport(NamedTuple):
    """What the draft model did during a step."""

    seconds: float = 0.0  # in all
    guesses: Mapping[int, Sequence[Guess]] = {}  # by sequence id
    pass_seconds: float = 0.0  # the mean time of the forward passes that made them
    has_failed: bool = False  # in this step or an earlier one. The KV that it should have written is missing


class StepResult(NamedTuple):
    results: list[SequenceResult]  # in the order of the inputs
    ended_at: float  # by `time.monotonic`
    draft_report: DraftReport | None = None
