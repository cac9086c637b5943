"""What a scheduler is, and what it is given. Offload, the cost model and speculation take part only through these."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.step import PrefillLimit, Step
from asyncllm.worker.messages import SequenceResult


class StepScheduler(Protocol):
    """What the engine asks of `Scheduler`, which says what each call means, or of `EncoderScheduler`."""

    running: list[Sequence]
    preemptions: int

    @property
    def num_waiting(self) -> int: ...
    @property
    def cache_usage(self) -> float: ...

    def add(self, sequence: Sequence, adapter_slot: int | None = None) -> None: ...
    def finish(self, sequence: Sequence) -> None: ...
    def plan(self) -> Step | None: ...
    def complete_step(self, results: Iterable[SequenceResult]) -> Iterator[tuple[Sequence, SequenceResult]]: ...
    def reset_prefix_cache(self, preempt: bool = False) -> bool: ...
    def erase(self, cache_salt: str, unfinished: Iterable[Sequence]) -> None: ...


class Limits(Protocol):
    """The most that one step may hold."""

    @property
    def rows(self) -> int: ...
    @property
    def sequences(self) -> int: ...
    @property
    def logit_rows(self) -> int: ...
    @property
    def block_size(self) -> int: ...


class Offload(Protocol):
    """KV kept outside the pool. No call may block, or call the scheduler back before it returns."""

    def load(self, sequence: Sequence) -> None:
        """The sequence has just been given its blocks. To fill some of them, set its `load_boundary`."""

    def update_loads(self) -> None:
        """A step is about to be planned. Skip what has been loaded, and move each `load_boundary`."""

    def save(self, sequence: Sequence) -> None:
        """More of the sequence's blocks are full."""

    def forget(self, sequence: Sequence) -> None:
        """It is about to give up its blocks. Clear its `load_boundary`, and hold any that is still being copied."""


class PrefillLimiter(Protocol):
    """Keeps a long prompt from making a step so slow that the decoding sequences in it stutter."""

    def prefill_limit(self, decoding: list[int], joining: int) -> PrefillLimit | None:
        """For one step. `decoding` has the positions of those sequences, and `joining` more will be decoding soon."""


class Drafter(Protocol):
    """Guesses tokens for a step to check. A wrong guess costs time, and changes no answer."""

    def draft(self, step: Step) -> dict[int, list[int]]:
        """By index in the step: guesses to follow a single row, within `room_for_drafts` and the step's spare rows."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has finished."""


class DraftModel(Protocol):
    """A second model, which runs within the steps and keeps its KV in cache groups of its own."""

    def plan(self, step: Step) -> None:
        """All the step's rows are planned. Say in its inputs what the draft model is to do. Never preempt for that."""


class Lookahead(Protocol):
    """Makes guesses that depend on a sequence's latest token, and take a moment to make."""

    def look_ahead(self, running: list[Sequence]) -> bool:
        """Start on them. True if every one of the sequences would rather wait for its own; the engine is then woken."""
