"""Queues mask requests for one worker process of the sandbox, and recovers when that worker dies.

A worker is killed when it exceeds its time or memory limit. That loses nothing, because a matcher can be rebuilt in a
new worker from its grammar and its answer's tokens. What remains is to find out which grammar was at fault:

- If the worker had already served requests, other grammars may have filled its memory. So the request that was running
  is tried again, as the first request of a new worker.
- If a request kills a new worker, its own grammar is at fault. That grammar moves to the fallback queue, whose worker
  has more time. If it is already there, it is refused as too complex.
"""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from queue import SimpleQueue

from asyncllm.structured.messages import (
    BATCH_SECONDS,
    MaskBatch,
    MaskReply,
    MaskRequest,
    MatcherSpec,
    Question,
    WorkerLimits,
)
from asyncllm.structured.sandbox import Sandbox, WorkerConnection
from asyncllm.types.errors import DeadEndError, EngineDeadError, EngineGenerateError

# A request that creates a matcher carries a whole grammar, and is sent in vain if the worker ends the batch before it.
MAX_NEW_MATCHERS_PER_BATCH = 8

_ids = itertools.count()


@dataclass(eq=False)
class AssignedGrammar:
    """A request's grammar and the queue that serves it. All of the request's answers share it, and so move together."""

    spec: MatcherSpec
    queue: "MaskQueue"


@dataclass(eq=False)
class RemoteMatcher:
    """The engine's record of one answer's matcher, which lives in a worker.

    To get a mask, extend `tokens`, replace `mask` with a new future, and submit this to the grammar's queue. Neither
    they nor `draft` may change again until that future is done.
    """

    grammar: AssignedGrammar
    tokens: list[int] = field(default_factory=list)
    mask: Future[bytes] = field(default_factory=Future)
    question: Question = Question.MASK
    draft: Sequence[int] = ()
    is_released: bool = False
    last_mask_seconds: float = 0.0
    start_tag: float | None = None  # its next request's place in the queue; None if it is new to the queue
    id: int = field(default_factory=_ids.__next__)


class MaskQueue:
    """Has one worker and one thread that talks to it, and starts both on first use. Any thread may call it.

    The order is start-time fair queueing. Each request has a start tag in virtual time, and the smallest tag is served
    first. A matcher's next tag is later by the CPU time that its last mask took. So a cheap mask waits only for the
    request in progress, and not for every expensive one in the queue.
    """

    def __init__(self, name: str, limits: WorkerLimits, sandbox: Sandbox, fallback: "MaskQueue | None") -> None:
        self.name, self.limits, self.fallback = name, limits, fallback
        self._sandbox = sandbox
        self._thread: threading.Thread | None = None
        # Guards `_thread` and `_is_stopped`. It is reentrant because the garbage collector may call `stop` at any time.
        self._lock = threading.RLock()
        self._is_stopped = False
        self._inbox: SimpleQueue[RemoteMatcher | None] = SimpleQueue()  # None tells the thread to stop
        self._released: SimpleQueue[int] = SimpleQueue()
        # Only the queue's own thread uses the attributes below.
        self._heap: list[tuple[float, float, int, RemoteMatcher]] = []
        self._virtual_time = 0.0
        self._first_tags: dict[int, float] = {}  # the last tag given to a new matcher, by the size class of its grammar
        self._worker: WorkerConnection | None = None
        self._worker_has_replied = False
        self._tokens_sent: dict[int, int] = {}  # for each matcher that the worker has, how many tokens it has consumed

    def submit(self, matcher: RemoteMatcher) -> None:
        """Queue a request for the mask that follows `matcher.tokens`. The result or error goes to `matcher.mask`."""
        with self._lock:
            if self._is_stopped:
                return _resolve(matcher, EngineDeadError("the engine was shut down"))
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=f"asyncllm-grammars-{self.name}", daemon=True)
                thread.start()
                self._thread = thread
            self._inbox.put(matcher)

    def release(self, matcher: RemoteMatcher) -> None:
        """Let the worker free the matcher. It is told with the next batch, so that no thread is woken just for this."""
        matcher.is_released = True
        self._released.put(matcher.id)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._inbox.put(None)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        while self._drain_inbox():
            self._serve(self._next_batch())
        for *_, matcher in self._heap:
            _resolve(matcher, EngineDeadError("the engine was shut down"))
        self._drop_worker()

    def _drain_inbox(self) -> bool:
        """Move new requests to the heap, and block while there are none at all. Returns False once told to stop."""
        while not (self._heap and self._inbox.empty()):
            if (matcher := self._inbox.get()) is None:
                return False
            tag = matcher.start_tag
            self._enqueue(matcher, self._first_tag(matcher) if tag is None else max(tag, self._virtual_time))
        return True

    def _first_tag(self, matcher: RemoteMatcher) -> float:
        """A new matcher's cost is unknown, so each is assumed to take a whole batch's time.

        A burst of new grammars therefore can't all get ahead of the answers that are running. Each power-of-two size
        of grammar is counted separately, so that a small one does not wait behind a burst of large ones.
        """
        size = len(matcher.grammar.spec.grammar).bit_length()
        self._first_tags[size] = max(self._first_tags.get(size, 0.0), self._virtual_time) + BATCH_SECONDS
        return self._first_tags[size]

    def _enqueue(self, matcher: RemoteMatcher, tag: float) -> None:
        matcher.start_tag = tag
        heapq.heappush(self._heap, (tag, matcher.last_mask_seconds, matcher.id, matcher))

    def _next_batch(self) -> list[RemoteMatcher]:
        batch, new_matchers = [], 0
        while self._heap and new_matchers < MAX_NEW_MATCHERS_PER_BATCH:
            *_, matcher = heapq.heappop(self._heap)
            if matcher.grammar.queue is not self:  # another answer of its request has moved their grammar
                self._forward(matcher)
            elif not matcher.is_released:
                batch.append(matcher)
                new_matchers += matcher.id not in self._tokens_sent
        return batch

    def _serve(self, batch: list[RemoteMatcher]) -> None:
        if not batch:
            return
        try:
            worker = self._worker = self._worker or self._sandbox.start_worker(self.limits)
        except Exception as cause:  # any error must reach the futures, or their requests would wait for ever
            return self._fail(batch, EngineGenerateError(f"can't start the grammars' sandbox: {cause!r}"))
        released = [self._released.get() for _ in range(self._released.qsize())]
        for matcher_id in released:
            self._tokens_sent.pop(matcher_id, None)
        requests = list(map(self._request, batch))
        answered, began = 0, time.monotonic()
        try:
            worker.send(MaskBatch(released, requests))
            for matcher, request in zip(batch, requests, strict=True):
                reply = worker.receive()
                answered, began = answered + 1, time.monotonic()
                self._complete(matcher, request, reply)
                if reply.ends_batch:
                    break
        except (EOFError, OSError):
            self._worker_died(batch.pop(answered), time.monotonic() - began)
        for matcher in batch[answered:]:
            self._enqueue(matcher, matcher.start_tag or 0.0)

    def _request(self, matcher: RemoteMatcher) -> MaskRequest:
        sent = self._tokens_sent.get(matcher.id)
        spec = matcher.grammar.spec if sent is None else None
        return MaskRequest(matcher.id, matcher.tokens[sent:], spec, matcher.question, matcher.draft)

    def _complete(self, matcher: RemoteMatcher, request: MaskRequest, reply: MaskReply) -> None:
        self._worker_has_replied = True
        self._tokens_sent[matcher.id] = self._tokens_sent.get(matcher.id, 0) + len(request.tokens)
        self._virtual_time = max(self._virtual_time, matcher.start_tag or 0.0)
        matcher.last_mask_seconds, matcher.start_tag = reply.seconds, self._virtual_time + reply.seconds
        # If the release went out in this same batch, the request has created the matcher again.
        if matcher.is_released:
            self._released.put(matcher.id)
        _resolve(matcher, reply.mask if reply.error is None else DeadEndError(reply.error))

    def _worker_died(self, matcher: RemoteMatcher, seconds: float) -> None:
        """`matcher` is the one whose request the worker had been running for `seconds`."""
        # A request that seems to have hit the time limit goes straight to the fallback, since a retry would waste as
        # much time again. Without a fallback it is retried all the same, because the only other choice is to fail it.
        should_retry = self._worker_has_replied and (self.fallback is None or seconds < self.limits.seconds)
        self._drop_worker()
        if should_retry:
            self._enqueue(matcher, -1.0)  # ahead of all others, so that it runs in a worker that holds nothing else
        elif self.fallback is not None:
            matcher.grammar.queue = self.fallback
            self._forward(matcher)
        else:
            most = f"{self.limits.seconds:g} s or {self.limits.memory_bytes >> 20} MiB"
            cause = f"its rules or $refs chain too deep, or one step takes over {most}"
            self._fail([matcher], DeadEndError(f"it is too complex: {cause}"))

    def _forward(self, matcher: RemoteMatcher) -> None:
        matcher.start_tag = None  # each queue has its own virtual time
        matcher.grammar.queue.submit(matcher)

    def _fail(self, matchers: list[RemoteMatcher], error: Exception) -> None:
        for matcher in matchers:
            _resolve(matcher, EngineDeadError("the engine was shut down") if self._is_stopped else error)

    def _drop_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker, self._worker_has_replied, self._tokens_sent = None, False, {}


def _resolve(matcher: RemoteMatcher, result: bytes | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # the task that waited for the future was cancelled
        if isinstance(result, Exception):
            matcher.mask.set_exception(result)
        else:
            matcher.mask.set_result(result)
