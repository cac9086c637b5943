"""Keeps the requests that have not ended: it starts each one, passes it its tokens, and ends it."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt

from asyncllm.engine.adapter_loader import AdapterLoader
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.requests.request import Answer, Request
from asyncllm.engine.scheduling.interfaces import StepScheduler
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.lora.slots import Slots
from asyncllm.structured.guide import Guide
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.lora_request import Adapter
from asyncllm.worker.messages import SequenceResult

logger = logging.getLogger(__name__)


class GuideTable(dict[int, Guide]):
    """The guides of the unfinished sequences, by their ids. The sampler's thread fetches masks through it."""

    def mask(self, sequence_id: int, deadline: float) -> list[npt.NDArray[np.int32]]:
        guide = self.get(sequence_id)  # it is gone if the request was aborted while its step ran
        return [] if guide is None else guide.allowed(deadline)


class RequestTracker:
    def __init__(
        self,
        scheduler: StepScheduler,
        metrics: MetricsRecorder,
        guides: GuideTable,
        adapter_loader: AdapterLoader | None,
        adapter_slots: int,
    ) -> None:
        self.slots = Slots(adapter_slots, self._load_adapter, self._start, self._fail)
        self._scheduler, self._metrics, self._guides, self._adapter_loader = scheduler, metrics, guides, adapter_loader
        self._requests: dict[str, set[Request]] = {}  # ids need not be unique
        self._answers: dict[Sequence, Answer] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def sequences(self) -> Iterable[Sequence]:
        """Those of the unfinished answers, including any that the scheduler has not been given yet."""
        return self._answers.keys()

    def with_id(self, request_id: str) -> list[Request]:
        return list(self._requests.get(request_id, ()))

    def add(self, request: Request) -> None:
        self._requests.setdefault(request.id, set()).add(request)
        for answer in request.answers:
            self._answers[answer.sequence] = answer
            if guide := answer.sequence.guide:
                self._guides[answer.sequence.id] = guide
        if adapter := request.prompt.adapter:
            self.slots.enter(request, adapter, request.answers[0].sequence.order)
        else:
            self._start(request, None)

    def mark_scheduled(self, sequences: Iterable[Sequence], now: float) -> None:
        for sequence in sequences:
            if len(sequence.tokens) == sequence.prompt_length:
                answer = self._answers[sequence]
                answer.scheduled_at = answer.scheduled_at or now

    def deliver(self, sequence: Sequence, result: SequenceResult, now: float) -> None:
        """Take a token, a finished embedding or a failure, as `Scheduler.complete_step` yields them."""
        answer = self._answers[sequence]
        if result.error is not None:
            return self._fail(answer.request, result.error)
        if result.token is None:
            self._metrics.record_prompt(sequence)
            answer.first_token_at = answer.last_token_at = now
            return self._finish(answer, "stop", now)
        if not answer.first_token_at and answer.index == 0:
            for sibling in answer.request.answers[1:]:
                self._scheduler.add(sibling.sequence, sequence.adapter_slot)
        self._metrics.record_token(answer, now)
        answer.first_token_at, answer.last_token_at = answer.first_token_at or now, now
        try:
            reason = answer.push(result.token, result.logprobs)
        except Exception as cause:
            logger.exception("A request has failed")
            return self._fail(answer.request, EngineGenerateError(f"token {result.token} has no text: {cause!r}"))
        if reason is None:
            answer.request.notify(answer)
        else:
            self._finish(answer, reason, now)

    def end(self, request: Request, reason: str) -> None:
        now = time.monotonic()
        for answer in request.answers:
            if answer.finish_reason is None:
                self._finish(answer, reason, now)

    def fail_all(self, new_error: Callable[[], Exception]) -> None:
        """For an engine that has stopped. It leaves the scheduler alone, whose state may be broken."""
        for request in itertools.chain.from_iterable(self._requests.values()):
            request.fail(new_error())
        self._requests.clear()
        self._answers.clear()
        self._guides.clear()

    def _load_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self._adapter_loader is not None
        self._adapter_loader.load(slot, adapter, self.slots.loaded)

    def _start(self, request: Request, adapter_slot: int | None) -> None:
        """Only the first answer starts now. The others start at its first token, and share its prompt's blocks."""
        self._scheduler.add(request.answers[0].sequence, adapter_slot)

    def _fail(self, request: Request, error: EngineGenerateError) -> None:
        request.fail(error)
        self.end(request, "error")

    def _finish(self, answer: Answer, reason: str, now: float) -> None:
        request = answer.request
        self._scheduler.finish(answer.sequence)
        del self._answers[answer.sequence]
        self._guides.pop(answer.sequence.id, None)
        answer.finish(reason)
        self._metrics.record_finish(answer, reason, now)
        request.unfinished -= 1
        request.notify(answer)
        if not request.unfinished:
            self.slots.leave(request)
            self._requests[request.id].remove(request)
            if not self._requests[request.id]:
                del self._requests[request.id]
