"""One turn of the engine: take in the steps that have finished, then plan new ones and submit them."""

import asyncio
import os
import time
import weakref
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from asyncllm.engine.headroom import Headroom
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.request_tracker import RequestTracker
from asyncllm.engine.requests.request import Request
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.draft_model_proposer import DraftModelProposer
from asyncllm.engine.scheduling.interfaces import StepScheduler
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.executor import Executor
from asyncllm.worker.messages import StepResult
from asyncllm.worker.profiler import Profiler

_cores: "weakref.WeakSet[EngineCore]" = weakref.WeakSet()


class _InFlight(NamedTuple):
    planned: Step
    submitted_at: float
    future: Future[StepResult]


class EngineCore:
    def __init__(
        self,
        loop: EngineLoop,
        scheduler: StepScheduler,
        tracker: RequestTracker,
        executor: Executor,
        cost_model: StepCostModel,
        headroom: Headroom | None,
        metrics: MetricsRecorder,
        profiler: Profiler | None,
        draft_model: DraftModelProposer | None,
    ) -> None:
        self.loop, self.scheduler, self.tracker = loop, scheduler, tracker
        self._executor, self._cost_model, self._metrics, self._profiler = executor, cost_model, metrics, profiler
        self._headroom, self._draft_model = headroom, draft_model
        self._steps: deque[_InFlight] = deque()
        self._last_ended_at = 0.0
        self._resets: list[asyncio.Future[bool]] = []
        _cores.add(self)

    def add(self, request: Request) -> None:
        self.loop.change(self.tracker.add, request)

    def abort(self, request: Request) -> None:
        if request.unfinished and self.loop.error is None:
            self.loop.change(self.tracker.end, request, "abort")

    async def reset_prefix_cache(self, preempt: bool) -> bool:
        """With `preempt`, planning pauses until the steps in flight are complete, and their blocks can be taken."""
        if not preempt:
            return self.loop.change(self.scheduler.reset_prefix_cache)
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._resets.append(done)
        self.loop.wake()
        return await done

    def erase(self, cache_salt: str) -> None:
        self.loop.change(self.scheduler.erase, cache_salt, self.tracker.sequences)

    def turn(self) -> bool:
        """Returns whether there is work left."""
        began = time.monotonic()
        while self._steps and self._steps[0].future.done():
            self._complete(self._steps.popleft())
        completed = time.monotonic()
        if self._resets and self.scheduler.reset_prefix_cache(preempt=True):
            self._answer_resets(True)
        self.tracker.slots.grant()
        while not self._resets and (step := self.scheduler.plan()):
            self._submit(step)
        if self._profiler:
            self._profiler.record_turn(began, completed, has_work=bool(self._steps))
        if (is_idle := self._is_idle()) and self._headroom:
            self._headroom.fill_later(self._is_idle)
        return not is_idle

    def fail_all(self) -> None:
        """For an engine that has stopped."""
        self.tracker.fail_all(self.loop.dead_error)
        self._answer_resets(False)
        if self._headroom:
            self._headroom.stop()

    def _is_idle(self) -> bool:
        return not (self._steps or self.tracker.has_requests)

    def _submit(self, step: Step) -> None:
        now, future = time.monotonic(), self._executor.submit(step.inputs)
        self._steps.append(_InFlight(step, now, future))
        future.add_done_callback(self.loop.wake_from_thread)
        self._metrics.record_step(step.rows)
        self.tracker.mark_scheduled(step.sequences, now)

    def _complete(self, step: _InFlight) -> None:
        now, (results, ended_at, draft) = time.monotonic(), step.future.result()
        if not self._steps:  # no step was queued after it, so the device idled until now: count that as its cost
            ended_at = now
        seconds, self._last_ended_at = ended_at - max(step.submitted_at, self._last_ended_at), ended_at
        if draft and self._draft_model:
            seconds -= draft.seconds
            self._draft_model.record(step.planned, results, draft, seconds)
        self._cost_model.record_step(step.planned.inputs, seconds)
        for planned, result in zip(step.planned.inputs, results, strict=True):
            if planned.drafted:
                self._metrics.record_draft(planned.drafted, len(result.accepted))
        for sequence, result in self.scheduler.complete_step(results):
            self.tracker.deliver(sequence, result, now)

    def _answer_resets(self, result: bool) -> None:
        while self._resets:
            waiter = self._resets.pop()
            if not waiter.done() and not waiter.get_loop().is_closed():
                waiter.set_result(result)


def _disown_all() -> None:
    for core in list(_cores):
        core.loop.disown()


os.register_at_fork(after_in_child=_disown_all)
