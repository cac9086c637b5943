"""One answer in the making, as the scheduler sees it."""

from array import array
from collections.abc import Collection
from enum import Enum, auto

from asyncllm.engine.requests.pooler import Pooler
from asyncllm.engine.scheduling.token_counts import TokenCounts
from asyncllm.kvcache.identity import DigestChain, root_digest
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import PENDING_TOKEN, Guide, SampleSpec, SequenceInput, SequenceResult, TokenLogprobs

_PENDING_ROW = (PENDING_TOKEN,)


class State(Enum):
    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Sequence:
    """`computed` catches up with `planned`, and `planned` with the tokens. There are no other phases."""

    def __init__(
        self,
        sequence_id: int,
        prompt: list[int],
        params: SamplingParams,
        *,
        block_size: int,
        seed: int = 0,
        eos_token_ids: Collection[int] = (),
        cache_salt: str | None = None,
        priority: int = 0,
        scores_prompt: bool = False,
        pooler: Pooler | None = None,
        guide: Guide | None = None,
    ) -> None:
        assert params.max_tokens is not None
        self.id = sequence_id
        self.rank = (priority, sequence_id)  # the lowest goes first, and is preempted last
        self.params = params
        self.tokens = prompt.copy()
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + params.max_tokens
        self.stop_tokens = frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)))
        self.guide = guide
        self.penalized = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self.needs_last_token = self.penalized or guide is not None  # to say how the next one is drawn
        self.may_draft = not self.needs_last_token
        self.cache_salt = cache_salt
        self.digests = DigestChain(root_digest(cache_salt), self.tokens, block_size)

        self.state = State.NEW
        self.blocks = array("i")  # steps in flight read it, so no entry that they use may change
        self.planned = 0  # positions whose KV is written, or will be by a step in flight
        self.computed = 0  # positions whose KV is written
        self.limit: int | None = None  # a load may fill the blocks from here on, so steps stop short of it
        self.full_blocks = 0  # how many blocks the caches have been offered
        self.writers = 0  # steps in flight that write to its blocks
        self.cacheable = not params.skip_writing_prefix_cache

        self.adapter_slot: int | None = None
        self.pooler = pooler
        # Until the first token, every row needs logits.
        self.scoring = scores_prompt or bool(pooler and pooler.needs_every_row)
        self.prompt_scores: list[TokenLogprobs] = []
        # Where its prompt came from the first time it ran. Resuming after a preemption adds nothing.
        self.local_tokens = 0
        self.remote_tokens = 0
        self.tokens_by_store: dict[str, int] = {}  # adds up to `remote_tokens`
        self.preemptions = 0

        self._draw = SampleSpec(
            params, seed, tally=TokenCounts(self.tokens, len(prompt)) if self.penalized else None, guide=guide
        )

    @property
    def reads_cache(self) -> bool:
        return not (self.scoring or self.params.skip_reading_prefix_cache)

    @property
    def is_stalled(self) -> bool:
        return self.guide is not None and self.guide.is_stalled

    def skip_to(self, position: int) -> None:
        """A load has filled the blocks from `computed` up to here, and no step is in flight."""
        if not self.preemptions:
            self.remote_tokens += position - self.computed
        self.planned = self.computed = position

    def rows_wanted(self) -> int:
        """The known tokens that no step has yet; else one row for the token being drawn, unless that is the last."""
        if self.limit is not None:
            return self.limit - self.planned
        if self.guide and self.guide.is_late:
            return max(len(self.tokens) - 1 - self.planned, 0)  # all but the row that draws
        return len(self.tokens) - self.planned or int(self.planned + 1 < self.max_length)

    def plan(self, rows: int) -> SequenceInput:
        start, known = self.planned, len(self.tokens)
        self.planned = end = start + rows
        self.writers += 1
        tokens = self.tokens[start:end] if start < known else _PENDING_ROW
        draw = self._draw_at(end) if end >= known else None
        work = SequenceInput(self.id, tokens, start, self.blocks, draw, adapter_slot=self.adapter_slot)
        if self.pooler:
            return work._replace(pooled=rows if self.scoring else int(bool(draw)))
        if self.scoring and start < known:
            return work._replace(scored=self.tokens[start + 1 : end + 1], scored_top=self.params.prompt_logprobs or 0)
        return work

    def room_for_drafts(self) -> int:
        """How many rows may follow the one that was just planned, and draw as it does."""
        if not self.may_draft or not self.prompt_length < len(self.tokens) <= self.planned:
            return 0
        free_to_stop = self.prompt_length + self.params.min_tokens
        end = min(free_to_stop, self.max_length) if self.planned < free_to_stop else self.max_length
        return end - self.planned - 1

    def take(self, outcome: SequenceResult) -> None:
        if self.pooler and outcome.states is not None:
            self.pooler.add(outcome.states)
        if self.scoring:
            self.prompt_scores += outcome.prompt_scores
            self.scoring = outcome.token is None
        if outcome.token is not None:
            self.tokens.append(outcome.token)
            if self.guide:
                self.guide.ask((outcome.token,))

    def redo_last_row(self) -> None:
        """Its last step drew nothing, and no other is in flight. The same row will give the same bits."""
        self.planned -= 1

    def preempted(self) -> None:
        """Its rows will come again."""
        self.preemptions += 1
        if self.scoring:
            self.prompt_scores.clear()
        if self.pooler:
            self.pooler.clear()

    def _draw_at(self, position: int) -> SampleSpec:
        draw = self._draw
        if position - self.prompt_length < self.params.min_tokens:
            draw = draw._replace(banned=tuple(self.stop_tokens))
        if self.guide and position == self.prompt_length:
            self.guide.ask(())
        return draw
