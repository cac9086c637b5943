"""A step while it is being planned."""

from collections.abc import Callable
from dataclasses import dataclass, field

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.worker.messages import SequenceInput

# Says how many of a prompt's rows this step has time for. It is given the prompt's position, the rows that it wants,
# and whether all of them need logits. Each call uses up some of the step's time.
PrefillLimit = Callable[[int, int, bool], int]


@dataclass(eq=False)
class Step:
    rows_left: int
    logit_rows_left: int
    prefill_limit: PrefillLimit | None = None
    rows: int = 0
    drafted: int = 0  # how many of those are guesses
    is_out_of_time: bool = False  # the prefill limit has given a prompt fewer rows than there was room for
    inputs: list[SequenceInput] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of `inputs`
    needs_result: bool = False  # the next step can't be planned until this one is complete

    @property
    def has_room(self) -> bool:
        return self.rows_left > 0 and self.logit_rows_left > 0 and not self.is_out_of_time

    @property
    def only_decodes(self) -> bool:
        """Whether each sequence has one row, besides its draft."""
        return self.rows - self.drafted == len(self.inputs)

    def add(self, sequence: Sequence, rows: int, reserved: int = 0) -> None:
        """Plan as many of its `rows` as fit. A prompt leaves `reserved` rows for the decoding sequences behind it.

        The sequence has blocks for its first row. Groups with a window take those for the others now, if there are any.
        """
        if rows > 1:
            rows_left, logit_rows_left = self.rows_left - reserved, self.logit_rows_left - reserved
            if min(rows_left, logit_rows_left) <= 0 or self.is_out_of_time:
                return
            rows = room = min(rows, rows_left, logit_rows_left if sequence.needs_all_logits else rows)
            if sequence.planned + rows > sequence.tables.capacity:
                rows = room = min(rows, sequence.tables.reach() - sequence.planned)
            if self.prefill_limit:
                rows = self.prefill_limit(sequence.planned, room, sequence.needs_all_logits)
                self.is_out_of_time = rows < room
            if not rows:
                return
            if sequence.planned + rows > sequence.tables.capacity:
                sequence.tables.grow(sequence.planned + rows)
        planned = sequence.plan(rows)
        self.inputs.append(planned)
        self.sequences.append(sequence)
        self._count(rows, planned.logit_rows + len(planned.pooled))
        if sequence.needs_last_token and planned.sample is not None:
            self.needs_result = True

    def add_whole(self, sequence: Sequence) -> None:
        """Plan all of a prompt, whatever room is left, for a model that keeps no KV."""
        planned = sequence.plan(sequence.prompt_length)._replace(second_text_tokens=sequence.second_text_tokens)
        self.inputs.append(planned)
        self.sequences.append(sequence)
        self._count(sequence.prompt_length, len(planned.pooled))

    def add_draft(self, index: int, draft: list[int]) -> None:
        """The sequence must already have the blocks for it."""
        self.inputs[index] = self.sequences[index].plan_draft(self.inputs[index], draft)
        self._count(len(draft), len(draft))
        self.drafted += len(draft)
        self.needs_result = True

    def add_states(self) -> None:
        """For a model with recurrent layers, once all rows are planned."""
        self.inputs = [*map(Sequence.plan_state, self.sequences, self.inputs)]

    def _count(self, rows: int, logit_rows: int) -> None:
        self.rows += rows
        self.rows_left -= rows
        self.logit_rows_left -= logit_rows
