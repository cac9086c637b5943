"""One answer in the making, as the scheduler sees it."""

from collections.abc import Collection
from enum import Enum, auto
from functools import cached_property

from asyncllm.engine.scheduling.pooler import Pooler
from asyncllm.engine.scheduling.token_counts import TokenCounts
from asyncllm.kvcache.groups.tables import NO_TABLES, BlockTables
from asyncllm.kvcache.identity import DigestChain, root_digest, scoped_salt
from asyncllm.structured.guide import Guide
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import PENDING_TOKEN, Penalties, SampleSpec, SequenceInput, SequenceResult, TokenLogprobs

_PENDING_ROW = (PENDING_TOKEN,)


class State(Enum):
    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Sequence:
    """Prefill and decode are not separate phases. Planning a step advances `planned`, and completing it `computed`.

    Each group of fields below has one owner, and only that owner assigns to them.
    """

    def __init__(
        self,
        sequence_id: int,
        prompt: list[int],
        params: SamplingParams,
        *,
        block_size: int,
        seed: int = 0,
        eos_token_ids: Collection[int] = (),
        suppressed_tokens: tuple[int, ...] = (),
        cache_salt: str | None = None,
        adapter_digest: bytes | None = None,
        priority: int = 0,
        wants_prompt_logprobs: bool = False,
        pooler: Pooler | None = None,
        guide: Guide | None = None,
        second_text_tokens: int = 0,
    ) -> None:
        assert params.max_tokens is not None
        # These never change.
        self.id = sequence_id
        self.order = (priority, sequence_id)  # the lowest is scheduled first, and preempted last
        self.params = params
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + params.max_tokens
        self.stop_tokens = frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)))
        self.cache_salt, self.adapter_digest = cache_salt, adapter_digest
        self.guide, self.pooler, self.second_text_tokens = guide, pooler, second_text_tokens
        self.penalized = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self.needs_last_token = self.penalized or guide is not None  # to know how the next one is sampled
        self._sample = SampleSpec.of(params, seed, is_guided=guide is not None)._replace(banned=suppressed_tokens)

        # Its progress, which only its own methods change.
        self.tokens = prompt.copy()
        self.digests = DigestChain(root_digest(scoped_salt(cache_salt, adapter_digest)), self.tokens, block_size)
        self.planned = 0  # positions whose KV is written, or will be by a step in flight
        self.computed = 0  # positions whose KV is written
        pools_earlier_rows = pooler is not None and pooler.positions.start < len(prompt) - 1
        self.needs_all_logits = (
            wants_prompt_logprobs or pools_earlier_rows
        )  # any of the prompt's rows may be a logit row
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.preemptions = 0
        self._guided = len(prompt)  # how many of the tokens its guide knows
        # Where the prompt's KV came from when it first ran. Resuming after a preemption adds nothing.
        self.local_tokens = 0
        self.tokens_by_store: dict[str, int] = {}

        # The scheduler's.
        self.state = State.NEW
        self.adapter_slot: int | None = None
        self.tables: BlockTables = NO_TABLES
        self.published_blocks = 0  # how many full blocks the caches have been offered
        self.steps_in_flight = 0  # that write to its blocks
        self.cacheable = not params.skip_writing_prefix_cache
        self.may_draft = True

        # The race's. A load from a store may fill the blocks from this position on, so steps stop short of it.
        self.load_boundary: int | None = None
        self.load_times: tuple[float, float] | None = None  # when its first race began, and was last seen running

    @property
    def reads_cache(self) -> bool:
        return not (self.needs_all_logits or self.params.skip_reading_prefix_cache)

    @property
    def has_pooled_all(self) -> bool:
        """Whether it is an embedding's, and all of its states are in. Such a sequence samples no token."""
        return self.pooler is not None and self.computed == self.prompt_length

    @property
    def is_stalled(self) -> bool:
        return self.guide is not None and self.guide.is_stalled

    @property
    def remote_tokens(self) -> int:
        return sum(self.tokens_by_store.values())

    def rows_wanted(self) -> int:
        """The known tokens that no step has yet. If there are none, one row for the token that is being sampled."""
        if self.load_boundary is not None:
            return self.load_boundary - self.planned
        if self.guide and self.guide.is_late:
            return max(len(self.tokens) - 1 - self.planned, 0)  # the last row can't sample without its mask
        return len(self.tokens) - self.planned or int(self.planned + 1 < self.max_length)

    def room_for_drafts(self) -> int:
        """How many guesses may follow the row that was just planned.

        They all share that row's `SampleSpec`, so they stop at min_tokens, where the stop tokens' ban is lifted.
        """
        if not self.may_draft or not self.prompt_length < len(self.tokens) <= self.planned:
            return 0
        free_to_stop = self.prompt_length + self.params.min_tokens
        end = min(free_to_stop, self.max_length) if self.planned < free_to_stop else self.max_length
        return self.guide.room_for_drafts(end - self.planned - 1) if self.guide else end - self.planned - 1

    def start_at(self, position: int) -> None:
        """It has been given blocks, and the local prefix cache has filled them up to `position`."""
        if not self.preemptions:
            self.local_tokens = position
        self.planned = self.computed = position

    def skip_loaded(self, position: int, store: str) -> None:
        """A load from `store` has filled the blocks from `computed` to `position`. None of its steps is in flight."""
        if not self.preemptions:
            self.tokens_by_store[store] = self.tokens_by_store.get(store, 0) + position - self.computed
        self.planned = self.computed = position

    def plan(self, rows: int) -> SequenceInput:
        start, known = self.planned, len(self.tokens)
        self.planned = end = start + rows
        tokens = self.tokens[start:end] if start < known else _PENDING_ROW
        sample = self._sample_at(end) if end >= known and not self.pooler else None
        blocks, other_blocks = self.tables.blocks, self.tables.other_blocks
        # Keywords would be slower, and this runs for every sequence in every step.
        planned = SequenceInput(self.id, tokens, start, blocks, sample, (), 0, (), self.adapter_slot, 0, other_blocks)
        if self.pooler:
            return planned._replace(pooled=self.pooler.rows_among(start, end))
        if self.needs_all_logits and start < known:
            targets = self.tokens[start + 1 : end + 1]
            return planned._replace(prompt_targets=targets, prompt_top=self.params.prompt_logprobs or 0)
        return planned

    def plan_draft(self, planned: SequenceInput, draft: list[int]) -> SequenceInput:
        self.planned += len(draft)
        if self.guide:
            self.guide.ask_draft(draft)
        return planned._replace(tokens=[*planned.tokens, *draft], drafted=len(draft))

    def plan_state(self, planned: SequenceInput) -> SequenceInput:
        """A draft may be rejected along with the row before it, and a row whose mask is late must run again."""
        undoable = planned.drafted + bool(planned.drafted or (self.guide and planned.sample))
        return planned._replace(state=self.tables.plan_state(planned.start, self.planned, undoable))

    def rewind_to(self, position: int) -> None:
        """The rows from here on must be planned again. No other step of this sequence is in flight."""
        self.planned = position

    def mark_computed(self, position: int) -> None:
        # An aborted sequence never appends its pending token, so `position` may be one past its tokens.
        self.computed = min(position, len(self.tokens))

    def apply_result(self, result: SequenceResult) -> None:
        if self.pooler and result.states is not None:
            self.pooler.add(result.states)
        if self.needs_all_logits:
            self.prompt_logprobs += result.prompt_logprobs
            self.needs_all_logits = result.token is None
        if result.token is not None:
            self.tokens.append(result.token)

    def update_guide(self) -> None:
        """A step that was to sample for it is complete, and all of its tokens have been applied."""
        if self.guide:
            self.guide.ask(self.tokens[self._guided :])
            self._guided = len(self.tokens)

    def preempt(self) -> None:
        """It has lost its blocks, so all of its rows will come again."""
        self.preemptions += 1
        self.planned = self.computed = 0
        if self.needs_all_logits:
            self.prompt_logprobs.clear()
        if self.pooler:
            self.pooler.clear()

    @cached_property
    def _token_counts(self) -> TokenCounts:
        """Made on first use, so that a long queue takes no memory for it."""
        return TokenCounts(self.tokens, self.prompt_length)

    def _sample_at(self, position: int) -> SampleSpec:
        sample, params = self._sample, self.params
        if position - self.prompt_length < params.min_tokens:
            sample = sample._replace(banned=(*sample.banned, *self.stop_tokens))
        if self.penalized:
            strengths = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            sample = sample._replace(penalties=Penalties(*strengths, *self._token_counts.count()))
        if self.guide and position == self.prompt_length:
            self.guide.ask(())
        return sample
