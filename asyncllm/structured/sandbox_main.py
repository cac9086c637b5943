"""The program that runs inside the sandbox: a fork server, and the workers that it forks. `sandbox.py` starts it.

Building llguidance's tokenizer from the vocabulary takes up to seconds, so the server does that once. A forked worker
shares the result, and is ready in a millisecond. That makes it cheap to let a bad grammar kill its worker.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import time
from io import BufferedRWPair
from typing import NoReturn

from llguidance import LLTokenizer

from asyncllm.structured.lookahead import draft_masks, forecast
from asyncllm.structured.matcher import GrammarError, Matcher, build_tokenizer
from asyncllm.structured.messages import (
    BATCH_SECONDS,
    MaskBatch,
    MaskReply,
    MaskRequest,
    Question,
    WorkerLimits,
    receive,
    send,
)

STACK_BYTES = 2**21
# A request's time limit grows by this much for each of its tokens, so that a long answer's matcher can be rebuilt.
REPLAY_SECONDS = 2e-5


def main() -> None:
    """Standard input is a socket. The engine sends the vocabulary on it, and then a new socket for each worker."""
    control = socket.socket(fileno=0)
    with contextlib.suppress(EOFError, OSError):  # the engine's process has ended
        with control.makefile("rwb") as stream:
            vocabulary = receive(stream)
            send(stream, None)
        tokenizer = build_tokenizer(vocabulary)
        del vocabulary
        gc.freeze()  # otherwise a worker's garbage collector would write to the shared pages, and so copy them
        _serve_forks(control, tokenizer)


def _serve_forks(control: socket.socket, tokenizer: LLTokenizer) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # workers leave no zombies, and `wait` lasts until all have ended
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # under the C API, the thread that started us has all blocked
    server = os.getpid()
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as engine:
                if not os.fork():
                    control.close()
                    _run_worker(engine, tokenizer)
    finally:
        if os.getpid() == server:  # a worker that raises comes here too, and must not end the others
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(server, signal.SIGTERM)
            os.killpg(server, signal.SIGCONT)  # a stopped worker acts on SIGTERM only once it runs again
            with contextlib.suppress(ChildProcessError):
                os.wait()
        os._exit(0)


def _run_worker(engine: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    """Serves batches until the engine closes the socket, or the process is killed for exceeding a limit."""
    for number in (signal.SIGTERM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # keeps Rust's crash reports out of the engine's log
    stream = engine.makefile("rwb")
    limits: WorkerLimits = receive(stream)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_STACK, STACK_BYTES)
    _lower_limit(resource.RLIMIT_DATA, _data_bytes() + limits.memory_bytes)
    send(stream, os.getpid())
    matchers: dict[int, Matcher] = {}
    while True:
        _serve_batch(receive(stream), matchers, tokenizer, limits.seconds, stream)


def _serve_batch(
    batch: MaskBatch, matchers: dict[int, Matcher], tokenizer: LLTokenizer, limit: float, out: BufferedRWPair
) -> None:
    for matcher_id in batch.released:
        matchers.pop(matcher_id, None)
    spent = 0.0
    for request in batch.requests:
        # A Python signal handler can't run while Rust code does, so SIGPROF keeps its default action: it kills us.
        signal.setitimer(signal.ITIMER_PROF, limit + REPLAY_SECONDS * len(request.tokens))
        began, mask, failure = time.thread_time(), b"", None
        try:
            if request.spec:
                matchers[request.matcher_id] = Matcher(request.spec, tokenizer)
            mask = _answer(matchers[request.matcher_id], request)
        except GrammarError as error:
            failure = str(error)
        spent += (seconds := time.thread_time() - began)
        send(out, MaskReply(mask, failure, seconds, ends_batch=spent > BATCH_SECONDS))
        if spent > BATCH_SECONDS:
            break
    signal.setitimer(signal.ITIMER_PROF, 0)


def _answer(matcher: Matcher, request: MaskRequest) -> bytes:
    mask = matcher.advance(request.tokens)
    if request.question is Question.DRAFT:
        return b"".join(draft_masks(matcher, mask, request.draft))
    return forecast(matcher, mask).pack() if request.question is Question.FORECAST else mask


def _lower_limit(kind: int, most: int) -> None:
    with contextlib.suppress(ValueError):  # the hard limit is lower already
        resource.setrlimit(kind, (most, most))


def _data_bytes() -> int:
    """The memory that the process already has, which RLIMIT_DATA counts too."""
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[5]) * resource.getpagesize()
    except FileNotFoundError:  # macOS has no /proc, and gives ru_maxrss in bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
