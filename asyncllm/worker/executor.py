"""Runs steps away from the event loop. The engine knows the model only through `Executor`."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, Protocol, TypeVar

from asyncllm.lora.targets import AdapterWeights
from asyncllm.ops.backend import Ops
from asyncllm.worker.messages import SequenceInput, StepResult
from asyncllm.worker.runner import LaunchedStep


class Executor(Protocol):
    def submit(self, inputs: Sequence[SequenceInput]) -> Future[StepResult]:
        """Steps run in the order that they are submitted, and can't be cancelled."""

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        """Steps that are already submitted still see the slot's old adapter. Later ones see this one."""

    def close(self) -> None:
        """Wait for the submitted steps, then free the model and the KV pool. It may be called again."""


class StepRunner(Protocol):
    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> LaunchedStep: ...

    def close(self) -> None: ...


RunnerWrapper = Callable[[StepRunner, Ops], StepRunner]
_Runner = TypeVar("_Runner", bound=StepRunner)
_Unreported = deque[tuple[LaunchedStep, Future[StepResult]]]


class ThreadExecutor(Generic[_Runner]):
    """Runs the model on a thread of this process.

    When another step is queued, a finished step is reported only just before that one's kernels start. The report wakes
    the event loop, which takes the GIL. Any sooner, it would hold up the Python that prepares those kernels.
    """

    def __init__(
        self, ops: Ops, make_runner: Callable[[Callable[[], None]], _Runner], wrap: RunnerWrapper | None = None
    ) -> None:
        """`make_runner` is given the function that the runner must call just before a step's kernels start.

        With `wrap`, steps are launched through what it makes of the runner.
        """
        self._ops = ops
        self._unreported: _Unreported = deque()
        self._runner: _Runner | None = make_runner(partial(_report_all, self._unreported))
        self._wrapped = wrap(self.runner, ops) if wrap else None
        self._latest: Future[StepResult] | None = None
        self._adapter_loads: dict[int, AdapterWeights] = {}
        self._launcher = ThreadPoolExecutor(1, "asyncllm-runner", ops.bind_thread)
        # A GPU is still working when its launch returns. A second thread waits for it, so the next launch need not.
        self._waiter = ThreadPoolExecutor(1, "asyncllm-waiter", ops.bind_thread)

    @property
    def runner(self) -> _Runner:
        assert self._runner is not None
        return self._runner

    def submit(self, inputs: Sequence[SequenceInput]) -> Future[StepResult]:
        self._latest = step = Future[StepResult]()
        step.set_running_or_notify_cancel()
        adapter_loads, self._adapter_loads = self._adapter_loads, {}
        self._launcher.submit(self._launch, step, inputs, adapter_loads).add_done_callback(partial(_fail_with, step))
        return step

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        self._adapter_loads[slot] = weights

    def stop(self) -> None:
        """The first half of `close`, after which another executor may use the model."""
        self._launcher.shutdown()
        self._waiter.shutdown()
        _report_all(self._unreported)
        if self._runner:
            self._runner.close()
            self._runner = self._wrapped = None

    def close(self) -> None:
        self.stop()
        self._ops.close()
        self._adapter_loads.clear()

    def _launch(
        self, step: Future[StepResult], inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]
    ) -> None:
        try:
            launched = (self._wrapped or self.runner).launch(inputs, adapter_loads)
        except BaseException as error:
            _report_all(self._unreported)
            step.set_exception(error)
            return
        if launched.fence:
            self._waiter.submit(_report, launched, step).add_done_callback(partial(_fail_with, step))
        else:
            self._unreported.append((launched, step))
            if step is self._latest:
                _report_all(self._unreported)


def _fail_with(step: Future[StepResult], job: Future[None]) -> None:
    """A job fails without running if its thread can't be started, or can't be bound to the device."""
    if (error := job.exception()) is not None and not step.done():
        step.set_exception(error)


def _report_all(unreported: _Unreported) -> None:
    while unreported:
        _report(*unreported.popleft())


def _report(launched: LaunchedStep, step: Future[StepResult]) -> None:
    try:
        results = launched.results()
    except BaseException as error:
        step.set_exception(error)
    else:
        step.set_result(StepResult(results, time.monotonic(), launched.draft_report))
