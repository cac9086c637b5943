"""The requests that have not ended: how each one starts, takes its tokens and ends."""

import itertools
import logging
import random
import time
from collections.abc import Callable, Collection, Iterable
from hashlib import blake2b

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.metrics.collector import Metrics
from asyncllm.engine.requests.request import Answer, Request
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.lora.slots import Slots
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.lora_request import Adapter
from asyncllm.worker.messages import SequenceResult
from asyncllm.worker.runner import Runner

logger = logging.getLogger(__name__)


class RequestTracker:
    def __init__(
        self,
        args: AsyncEngineArgs,
        runner: Runner,
        scheduler: Scheduler,
        eos_token_ids: Collection[int],
        load_slot: Callable[[int, Adapter], None],
    ) -> None:
        self.slots = Slots(args.max_loras if runner.adapters else 0, load_slot, self._start, self._fail)
        self.metrics = Metrics(args, runner.limits, runner.ops, scheduler, self.slots)
        self._scheduler = scheduler
        self._block_size = runner.limits.block_size
        self._eos_token_ids = eos_token_ids
        self._by_priority = args.scheduling_policy == "priority"
        self._seeds = random.Random(args.seed)
        self._sequence_ids = itertools.count()
        self._requests: dict[str, set[Request]] = {}  # ids need not be unique
        self._answers: dict[Sequence, Answer] = {}

    def add(self, request: Request, priority: int) -> None:
        params, prompt = request.params, request.prompt
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        for index in range(params.n):
            sequence = Sequence(
                next(self._sequence_ids),
                prompt.token_ids,
                params,
                block_size=self._block_size,
                seed=_child_seed(seed, index),
                eos_token_ids=self._eos_token_ids,
                cache_salt=prompt.kv_salt,
                priority=priority if self._by_priority else 0,
                scores_prompt=params.prompt_logprobs is not None and index == 0,
                pooler=request.pooler,
                guide=request.new_guide() if request.new_guide else None,
            )
            self._answers[sequence] = Answer(request, index, sequence)
            request.answers.append(self._answers[sequence])
        self._requests.setdefault(request.id, set()).add(request)
        if prompt.adapter:
            self.slots.enter(request, prompt.adapter, request.answers[0].sequence.rank)
        else:
            self._start(request, None)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def with_id(self, request_id: str) -> list[Request]:
        return list(self._requests.get(request_id, ()))

    def scheduled(self, sequences: Iterable[Sequence], now: float) -> None:
        for sequence in sequences:
            if len(sequence.tokens) == sequence.prompt_length:
                answer = self._answers[sequence]
                answer.scheduled_at = answer.scheduled_at or now

    def deliver(self, sequence: Sequence, outcome: SequenceResult, now: float) -> None:
        """A token or a failure, as `Scheduler.land` yields them."""
        answer = self._answers[sequence]
        if outcome.token is None:
            assert outcome.error is not None
            return self._fail(answer.request, outcome.error)
        if not answer.first_token_at and answer.index == 0:
            for sibling in answer.request.answers[1:]:
                self._scheduler.add(sibling.sequence)
        self.metrics.drew(answer, now)
        try:
            reason = answer.push(outcome.token, outcome.score)
        except Exception as cause:
            logger.exception("A request has failed")
            return self._fail(answer.request, EngineGenerateError(f"token {outcome.token} has no text: {cause!r}"))
        if reason is None:
            answer.request.notify(answer)
        else:
            self._finish(answer, reason, now)

    def end(self, request: Request, reason: str) -> None:
        now = time.monotonic()
        for answer in request.answers:
            if answer.finish_reason is None:
                self._finish(answer, reason, now)

    def abandon(self, new_error: Callable[[], Exception]) -> None:
        """For an engine that has stopped: fail every request, and leave the scheduler as it is."""
        self.metrics.stopped()
        for request in itertools.chain.from_iterable(self._requests.values()):
            request.fail(new_error())
        self._requests.clear()
        self._answers.clear()

    def _start(self, request: Request, adapter_slot: int | None) -> None:
        for answer in request.answers:
            answer.sequence.adapter_slot = adapter_slot
        # The other answers start at this one's first token, when they can share its prompt's blocks.
        self._scheduler.add(request.answers[0].sequence)

    def _fail(self, request: Request, error: EngineGenerateError) -> None:
        request.fail(error)
        self.end(request, "error")

    def _finish(self, answer: Answer, reason: str, now: float) -> None:
        request = answer.request
        self._scheduler.finish(answer.sequence)
        del self._answers[answer.sequence]
        answer.finish(reason)
        self.metrics.finished(answer, reason, now)
        request.unfinished -= 1
        request.notify(answer)
        if not request.unfinished:
            self.slots.leave(request)
            self._requests[request.id].remove(request)
            if not self._requests[request.id]:
                del self._requests[request.id]


def _child_seed(seed: int, index: int) -> int:
    """Hashed, so that the second answer of one seed is not the first answer of the next."""
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) if index else seed
