"""The engine's loop: plan steps, hand them to the runner, and give what comes back to the roster.

It is a callback and not a task, so an idle engine leaves nothing on the event loop, and may move to another.
"""

import asyncio
import contextlib
import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.engine.interrupts import InterruptGuard
from asyncllm.engine.requests.request import Request
from asyncllm.engine.requests.tracker import RequestTracker
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.speculation import Speculator
from asyncllm.engine.scheduling.step import Step
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.lora.registry import AdapterRegistry
from asyncllm.lora.targets import AdapterWeights
from asyncllm.types.errors import EngineDeadError
from asyncllm.types.lora_request import Adapter
from asyncllm.worker.runner import Runner, Submitted

logger = logging.getLogger(__name__)

# An interrupt can make the event loop lose a callback. While there is work, a timer this far off makes up for it.
BACKSTOP_SECONDS = 0.25

_Result = TypeVar("_Result")
_cores: "weakref.WeakSet[EngineCore]" = weakref.WeakSet()


class EngineCore:
    """Only `post`, `wake_from_thread` and `close` may be called from another thread than the loop's."""

    def __init__(
        self, args: AsyncEngineArgs, runner: Runner, eos_token_ids: Collection[int], pace: StepCostModel
    ) -> None:
        self.scheduler = Scheduler(
            runner.limits,
            BlockPool(runner.kv.num_blocks),
            prefix_caching=args.enable_prefix_caching,
            chunked_prefill=args.enable_chunked_prefill,
        )
        self.scheduler.pacer = pace
        if args.speculation and runner.ops.exact:
            self.scheduler.drafter = Speculator(pace.slowdown)
        self.library: AdapterRegistry | None = None
        if runner.adapters:
            self.library = AdapterRegistry(
                runner.adapters.targets, args.max_cpu_loras or args.max_loras, args.served_model_names
            )
        self._roster = RequestTracker(args, runner, self.scheduler, eos_token_ids, self._load_slot)
        self.slots, self.metrics = self._roster.slots, self._roster.metrics
        self.pace = pace
        self.loop: asyncio.AbstractEventLoop | None = None
        self.error: EngineDeadError | None = None
        self._runner = runner
        self._steps: deque[Submitted] = deque()
        self._last_ended_at = 0.0
        self._profile = runner.start_profile() if args.profile else None
        self._posted: deque[Callable[[], None]] = deque()
        self._resets: list[asyncio.Future[bool]] = []
        self._turn_is_due = False
        self._backstop_at = 0.0
        self._guard = InterruptGuard(self._fail)
        self.is_forked = False
        _cores.add(self)

    def attach(self) -> None:
        """Make the running loop the engine's own, if the last one has closed."""
        if self.is_forked:
            raise self.dead_error()
        loop = asyncio.get_running_loop()
        if loop is not self.loop:
            if self.loop is not None and not self.loop.is_closed():
                raise RuntimeError("this engine belongs to another event loop, which is still open")
            self.loop, self._turn_is_due, self._backstop_at = loop, False, 0.0
            self.wake()

    def post(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the loop, before the next step is planned."""
        if self.error is None:
            self._posted.append(callback)
            self.wake_from_thread()

    def change(self, change: Callable[..., _Result], *arguments: Any) -> _Result:
        """Every change to the engine's state goes through here. If one does not run to its end, the engine stops."""
        self.wake()
        return self._guard.run(change, *arguments)

    def add(self, request: Request, priority: int) -> None:
        self.change(self._roster.add, request, priority)

    def abort_id(self, request_id: str) -> None:
        for request in self._roster.with_id(request_id):
            self.abort(request)

    def abort(self, request: Request) -> None:
        if request.unfinished and self.error is None:
            self.change(self._roster.end, request, "abort")

    async def reset_prefix_cache(self, preempt: bool) -> bool:
        if not preempt:
            return self.change(self.scheduler.reset_prefix_cache)
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._resets.append(done)
        self.wake()
        return await done

    def stop(self, error: EngineDeadError) -> None:
        """Plan no more, and give every waiter the error. The first error stays."""
        self._guard.run(self._stop, error)

    def close(self) -> None:
        """After `stop`: wait for the steps in flight, and let go of the model and its KV. Any thread may do this."""
        if self.library:
            self.library.close()
        if runner := vars(self).get("_runner"):  # an interrupted close may be repeated
            runner.close()
            del self._runner
        self.scheduler.remote = None
        self._posted.clear()

    def dead_error(self) -> EngineDeadError:
        """A new one each time, since raising an exception adds to its traceback."""
        error = EngineDeadError(str(self.error or "the engine has stopped"))
        error.__cause__ = self.error and self.error.__cause__
        return error

    def wake(self) -> None:
        """Plan again soon. It is deferred, so that requests that arrive together share a step."""
        if not self._turn_is_due and self.loop is not None and not self.loop.is_closed():
            self._set_backstop(self.loop)
            self._turn_is_due = True
            self.loop.call_soon(self._turn)

    def _set_backstop(self, loop: asyncio.AbstractEventLoop) -> None:
        if (now := time.monotonic()) >= self._backstop_at:
            loop.call_later(BACKSTOP_SECONDS, self._backstop)
            self._backstop_at = now + BACKSTOP_SECONDS

    def _backstop(self) -> None:
        self._backstop_at = 0.0
        self._turn()

    def wake_from_thread(self, _: object = None) -> None:
        if self.loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed; `attach` catches up
                self.loop.call_soon_threadsafe(self._turn)

    def _turn(self) -> None:
        self._turn_is_due = False
        if self.error is None:
            with contextlib.suppress(Exception):  # `_fail` has given it to every waiter
                self._guard.run(self._land_and_plan)
        self._guard.deliver()  # now, since the loop may be about to stop

    def _land_and_plan(self) -> None:
        began = time.monotonic()
        while self._posted:
            self._posted.popleft()()
        while self._steps and self._steps[0].done():
            self._land(self._steps.popleft())
        landed = time.monotonic()
        if self._resets and self.scheduler.reset_prefix_cache(preempt=True):
            self._answer_resets(True)
        self.slots.grant()
        while not self._resets and (step := self.scheduler.plan()):
            self._submit(step)
        if self._profile:
            self._profile.turned(began, landed, has_work=bool(self._steps))
        if self.loop and (self._steps or self._roster.has_requests):
            self._set_backstop(self.loop)

    def _fail(self, cause: BaseException) -> None:
        if self.error is None:
            logger.error("The engine has failed", exc_info=cause)
        error = EngineDeadError(f"the engine has failed: {cause!r}")
        error.__cause__ = cause
        self._stop(error)

    def _stop(self, error: EngineDeadError) -> None:
        self.error = self.error or error
        self._roster.abandon(self.dead_error)
        self._answer_resets(False)

    def _disown(self) -> None:
        """A forked child has a copy of the state, but none of the threads, and no right to the parent's sockets."""
        self.is_forked, self.error = True, None
        cause = f"this engine belongs to process {os.getppid()}, and can't be used in a fork of it"
        self._stop(EngineDeadError(f"{cause}: start the engine after forking, or use multiprocessing's spawn"))

    def _load_slot(self, slot: int, adapter: Adapter) -> None:
        assert self.library is not None
        self.library.weights(adapter).add_done_callback(lambda read: self.post(partial(self._fill_slot, slot, read)))

    def _fill_slot(self, slot: int, read: Future[AdapterWeights]) -> None:
        if (error := read.exception()) is None:
            self._runner.fill_slot(slot, read.result())
        self.slots.loaded(slot, error)

    def _submit(self, step: Step) -> None:
        submitted = self._runner.submit(step.work)
        self._steps.append(submitted)
        submitted.add_done_callback(self.wake_from_thread)
        self.metrics.stepped(step.rows)
        self._roster.scheduled(step.sequences, submitted.submitted_at)

    def _land(self, step: Submitted) -> None:
        now, outcomes = time.monotonic(), step.result()
        ended_at = step.ended_at if self._steps else now  # with none behind it, the wait for the loop is its cost too
        self.pace.stepped(step.works, ended_at - max(step.submitted_at, self._last_ended_at))
        self._last_ended_at = ended_at
        for work, outcome in zip(step.works, outcomes, strict=True):
            if work.drafted:
                self.metrics.speculated(work.drafted, len(outcome.accepted))
        for sequence, outcome in self.scheduler.land(outcomes):
            self._roster.deliver(sequence, outcome, now)

    def _answer_resets(self, result: bool) -> None:
        while self._resets:
            waiter = self._resets.pop()
            if not waiter.done() and not waiter.get_loop().is_closed():
                waiter.set_result(result)


def _disown_all() -> None:
    for core in list(_cores):
        core._disown()


os.register_at_fork(after_in_child=_disown_all)
