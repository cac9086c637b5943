"""Decides in which sandbox worker, and in which order, masks are computed, and what follows when a worker dies.

A worker's matchers are only a cache: each can be rebuilt from its grammar and its answer's tokens. So a call that kills
a used worker, whose memory others may have filled, is tried again in a new one. A call that kills a new worker is to
blame, and its request then moves to the next lane, or fails if there is none.
"""

import contextlib
import heapq
import itertools
import threading
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from queue import SimpleQueue

from asyncllm.structured.calls import BATCH_SECONDS, Batch, Call, Limits, Reply, Rules
from asyncllm.structured.sandbox import Sandbox, Worker
from asyncllm.types.errors import DeadEndError, EngineDeadError, EngineGenerateError

REBUILDS_A_BATCH = 8  # these calls are large, and a worker drops those that it has no time for

_ids = itertools.count()


@dataclass(eq=False)
class Route:
    """What a request's answers share."""

    rules: Rules
    lane: "Lane"


@dataclass(eq=False)
class Walk:
    """One answer's way through its grammar. Its tokens don't change while a mask is being computed."""

    route: Route
    tokens: list[int] = field(default_factory=list)
    mask: Future[bytes] = field(default_factory=Future)
    is_over: bool = False
    seconds: float = 0.0  # that its last mask took
    turn: float | None = None  # on its lane's clock, when its next mask is due; None if it is new there
    id: int = field(default_factory=_ids.__next__)


class Lane:
    """One worker, and the thread that talks to it. Any thread may call it.

    Masks are served by start-time fair queueing: an answer's next turn comes later by the time that its last one took,
    so a cheap mask waits for the call in progress, and not for every costly one in the queue.
    """

    def __init__(self, name: str, limits: Limits, sandbox: Sandbox, next_lane: "Lane | None") -> None:
        self.name, self.limits, self.next_lane = name, limits, next_lane
        self._sandbox = sandbox
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # for `_thread` and `_is_stopped`; reentrant, since a finalizer may call `stop`
        self._is_stopped = False
        self._inbox: SimpleQueue[Walk | None] = SimpleQueue()
        self._forgotten: SimpleQueue[int] = SimpleQueue()
        # The rest belongs to the thread.
        self._queue: list[tuple[float, float, int, Walk]] = []
        self._clock = 0.0
        self._first_turns: dict[int, float] = {}  # the last one given out, for each power-of-two size of grammar
        self._worker: Worker | None = None
        self._is_used = False  # whether the worker has answered a call
        self._known: dict[int, int] = {}  # by answer, how many of its tokens the worker has

    def submit(self, walk: Walk) -> None:
        with self._lock:
            if self._is_stopped:
                return _settle(walk, EngineDeadError("the engine was shut down"))
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=f"asyncllm-grammars-{self.name}", daemon=True)
                thread.start()
                self._thread = thread
            self._inbox.put(walk)

    def forget(self, walk: Walk) -> None:
        """The worker hears of it with the next batch, so that this wakes nobody."""
        walk.is_over = True
        self._forgotten.put(walk.id)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._inbox.put(None)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        while self._take_in():
            self._serve(self._next_batch())
        for *_, walk in self._queue:
            _settle(walk, EngineDeadError("the engine was shut down"))
        self._drop_worker()

    def _take_in(self) -> bool:
        """Blocks while there is nothing to do. False once it has been stopped."""
        while not (self._queue and self._inbox.empty()):
            if (walk := self._inbox.get()) is None:
                return False
            self._enqueue(walk, self._first_turn(walk) if walk.turn is None else max(walk.turn, self._clock))
        return True

    def _first_turn(self, walk: Walk) -> float:
        """Nobody knows yet what it costs. Spaced out, a crowd of new grammars can't pass the answers under way, and
        with a line for each size, a small one does not wait for all the large."""
        size = len(walk.route.rules.grammar).bit_length()
        self._first_turns[size] = max(self._first_turns.get(size, 0.0), self._clock) + BATCH_SECONDS
        return self._first_turns[size]

    def _enqueue(self, walk: Walk, turn: float) -> None:
        walk.turn = turn
        heapq.heappush(self._queue, (turn, walk.seconds, walk.id, walk))

    def _next_batch(self) -> list[Walk]:
        walks, rebuilds = [], 0
        while self._queue and rebuilds < REBUILDS_A_BATCH:
            *_, walk = heapq.heappop(self._queue)
            if walk.route.lane is not self:
                self._move(walk)
            elif not walk.is_over:
                walks.append(walk)
                rebuilds += walk.id not in self._known
        return walks

    def _serve(self, walks: list[Walk]) -> None:
        if not walks:
            return
        try:
            worker = self._worker = self._worker or self._sandbox.start_worker(self.limits)
        except Exception as cause:  # whatever it is, nobody may be left waiting
            return self._fail(walks, EngineGenerateError(f"can't start the grammars' sandbox: {cause!r}"))
        forgotten = [self._forgotten.get() for _ in range(self._forgotten.qsize())]
        for answer in forgotten:
            self._known.pop(answer, None)
        calls = list(map(self._call, walks))
        answered, began = 0, time.monotonic()
        try:
            worker.send(Batch(forgotten, calls))
            for walk, call in zip(walks, calls, strict=True):
                reply = worker.receive()
                answered, began = answered + 1, time.monotonic()
                self._answer(walk, call, reply)
                if reply.ends_batch:
                    break
        except (EOFError, OSError):
            self._worker_died(walks.pop(answered), time.monotonic() - began)
        for walk in walks[answered:]:
            self._enqueue(walk, walk.turn or 0.0)

    def _call(self, walk: Walk) -> Call:
        if (known := self._known.get(walk.id)) is None:
            return Call(walk.id, walk.tokens.copy(), walk.route.rules)
        return Call(walk.id, walk.tokens[known:], None)

    def _answer(self, walk: Walk, call: Call, reply: Reply) -> None:
        self._is_used = True
        self._known[walk.id] = self._known.get(walk.id, 0) + len(call.tokens)
        self._clock = max(self._clock, walk.turn or 0.0)
        walk.seconds, walk.turn = reply.seconds, self._clock + reply.seconds
        if walk.is_over:  # its id may have gone out ahead of this call
            self._forgotten.put(walk.id)
        _settle(walk, reply.mask if reply.fault is None else DeadEndError(reply.fault))

    def _worker_died(self, walk: Walk, seconds: float) -> None:
        # A call that seems to have run out of time is not worth its lane's time again, if it has another to go to.
        may_be_innocent = self._is_used and (self.next_lane is None or seconds < self.limits.seconds)
        self._drop_worker()
        if may_be_innocent:
            self._enqueue(walk, -1.0)  # first, so that it has the new worker to itself
        elif self.next_lane is not None:
            walk.route.lane = self.next_lane
            self._move(walk)
        else:
            most = f"{self.limits.seconds:g} s or {self.limits.memory_bytes >> 20} MiB"
            cause = f"its rules or $refs chain too deep, or one step takes over {most}"
            self._fail([walk], DeadEndError(f"it is too complex: {cause}"))

    def _move(self, walk: Walk) -> None:
        walk.turn = None
        walk.route.lane.submit(walk)

    def _fail(self, walks: list[Walk], error: Exception) -> None:
        for walk in walks:
            _settle(walk, EngineDeadError("the engine was shut down") if self._is_stopped else error)

    def _drop_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker, self._is_used, self._known = None, False, {}


def _settle(walk: Walk, result: bytes | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # its waiter was cancelled
        if isinstance(result, Exception):
            walk.mask.set_exception(result)
        else:
            walk.mask.set_result(result)
