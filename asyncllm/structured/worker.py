"""The sandbox's side: a fork server that reads the vocabulary once, and the workers that it forks.

A fork shares the vocabulary's memory, and is ready in a millisecond where a new process would take up to seconds.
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

from asyncllm.structured.calls import BATCH_SECONDS, Batch, Limits, Reply, receive, send
from asyncllm.structured.grammar import GrammarError, Matcher, read_vocabulary

STACK_BYTES = 2**21
REPLAY_SECONDS = 2e-5  # added to a call's time for each of its tokens, so that a long answer can be rebuilt


def main() -> None:
    """Standard input is a socket. The spelling comes on it, and then one socket for each worker to start."""
    control = socket.socket(fileno=0)
    with contextlib.suppress(EOFError, OSError):  # the engine has gone
        with control.makefile("rwb") as stream:
            spelling = receive(stream)
            send(stream, None)
        vocabulary = read_vocabulary(spelling, len(spelling.tokens))
        del spelling
        gc.freeze()  # or a worker's collector would touch, and so copy, every object that it shares
        _serve_forks(control, vocabulary)


def _serve_forks(control: socket.socket, vocabulary: LLTokenizer) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # workers leave no zombies, and `wait` lasts until all have ended
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = os.getpid()
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as engine:
                if not os.fork():
                    control.close()
                    _work(engine, vocabulary)
    finally:
        if os.getpid() == server:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(server, signal.SIGTERM)
            os.killpg(server, signal.SIGCONT)
            with contextlib.suppress(ChildProcessError):
                os.wait()
        os._exit(0)


def _work(engine: socket.socket, vocabulary: LLTokenizer) -> NoReturn:
    """Until the engine hangs up, or a limit ends the process."""
    for number in (signal.SIGTERM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust reports there how it died, which is no news to the engine's log
    stream = engine.makefile("rwb")
    limits: Limits = receive(stream)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, STACK_BYTES)
    _limit(resource.RLIMIT_DATA, _data_bytes() + limits.memory_bytes)
    send(stream, os.getpid())
    matchers: dict[int, Matcher] = {}
    while True:
        _answer(receive(stream), matchers, vocabulary, limits.seconds, stream)


def _answer(
    batch: Batch, matchers: dict[int, Matcher], vocabulary: LLTokenizer, limit: float, out: BufferedRWPair
) -> None:
    for answer in batch.forgotten:
        matchers.pop(answer, None)
    spent = 0.0
    for call in batch.calls:
        # No handler can run while Rust does, so the timer's signal is left to end the process.
        signal.setitimer(signal.ITIMER_PROF, limit + REPLAY_SECONDS * len(call.tokens))
        began, mask, fault = time.thread_time(), b"", None
        try:
            if call.rules:
                matchers[call.answer] = Matcher(call.rules, vocabulary)
            mask = matchers[call.answer].advance(call.tokens)
        except GrammarError as error:
            fault = str(error)
        spent += (seconds := time.thread_time() - began)
        send(out, Reply(mask, fault, seconds, ends_batch=spent > BATCH_SECONDS))
        if spent > BATCH_SECONDS:
            break
    signal.setitimer(signal.ITIMER_PROF, 0)


def _limit(kind: int, most: int) -> None:
    with contextlib.suppress(ValueError):  # it is lower already
        resource.setrlimit(kind, (most, most))


def _data_bytes() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[5]) * resource.getpagesize()
    except FileNotFoundError:  # macOS, which counts this one in bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
