"""One request of the C API: its events wait in a queue until the caller's thread comes for them."""

import threading
from collections import deque
from concurrent.futures import Future

from asyncllm.blocking.engine_thread import EngineThread, Job, JobCancelledError
from asyncllm.capi.status import Answer, Status
from asyncllm.llm import AsyncLLM
from asyncllm.server.local import LocalClient, Reply


class Request:
    def __init__(self, llm: AsyncLLM, thread: EngineThread, client: LocalClient, route: str, body: bytes) -> None:
        self.thread = thread
        self._llm = llm
        self._events: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._job = Job(lambda: client.post(route, body, self._add_event))
        self._job.outcome.add_done_callback(self._wake)
        thread.start(self._job)

    def cancel(self) -> None:
        self.thread.cancel(self._job)

    def wait(self, seconds: float | None, for_events: bool) -> Answer:
        """Returns the next event if there is one and it is wanted, and otherwise how the request has ended."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._job.outcome.done() or (for_events and self._events), seconds):
                return Answer.failure(Status.TIMEOUT, "the request is still running")
            if for_events and self._events:
                return Answer(Status.EVENT, text=self._events.popleft())
        try:
            body, _, failure = self._job.outcome.result()
        except JobCancelledError:
            if self._llm.errored:
                return Answer.failure(Status.CLOSED, self._llm.dead_error)
            return Answer.failure(Status.CANCELLED, "the request was cancelled")
        if failure is None:
            return Answer(Status.OK, text=body or b"[%b]" % b",".join(self._events))
        if failure.status == 503:
            return Answer.failure(Status.CLOSED if self._llm.errored else Status.BUSY, failure.message)
        return Answer.failure(Status.INVALID if failure.status < 500 else Status.FAILED, failure.message)

    def _add_event(self, event: bytes) -> None:
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()

    def _wake(self, _: Future[Reply]) -> None:
        with self._changed:
            self._changed.notify_all()
