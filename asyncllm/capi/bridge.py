"""The C library calls `dispatch`, on its caller's thread. Handles are keys of the two tables here."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from asyncllm.capi.status import Answer, Status
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.server_settings import ServerSettings
from asyncllm.types.errors import EngineDeadError, StartupError

if TYPE_CHECKING:
    from asyncllm.blocking.engine_thread import EngineThread
    from asyncllm.capi.request import Request
    from asyncllm.llm import AsyncLLM
    from asyncllm.server.local import LocalClient


class _Engine(NamedTuple):
    llm: "AsyncLLM"
    thread: "EngineThread"
    client: "LocalClient"


class _ClosedError(Exception):
    pass


_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}

_engines: dict[int, _Engine] = {}
_requests: dict[int, "Request"] = {}
_handles = itertools.count(1)
_lock = threading.Lock()  # keeps a request from being added to an engine that is being closed


def dispatch(function: str, handle: int, timeout_ms: int, route: bytes, json: bytes) -> Answer:
    try:
        match function:
            case "open":
                return _open(json)
            case "close":
                _close(handle)
            case "close_all":
                for engine in list(_engines):
                    dispatch("close", engine, 0, b"", b"")
            case "submit":
                return _submit(handle, route.decode(errors="replace"), json)
            case "next_event" | "result":
                return _wait(handle, timeout_ms, for_events=function == "next_event")
            case "cancel":
                _find_request(handle).cancel()
            case "abandon":
                _find_request(handle).cancel()
                _wait(handle, -1, for_events=False)
                return Answer.failure(Status.CANCELLED, "the callback cancelled the request")
    except (_ClosedError, EngineDeadError) as error:
        return Answer.failure(Status.CLOSED, error)
    return Answer(Status.OK)


def _open(json: bytes) -> Answer:
    try:
        settings = msgspec.json.decode(json, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        return Answer.failure(Status.INVALID, f"settings must be a JSON object: {error}")
    of_app = {field.name: settings.pop(field.name) for field in fields(ServerSettings) if field.name in settings}
    if unknown := settings.keys() - {field.name for field in fields(AsyncEngineArgs)}:
        return Answer.failure(Status.INVALID, f"{min(unknown)!r:.80} is not a setting")
    if "model" not in settings:
        return Answer.failure(Status.INVALID, "settings must name a model")
    # The caller's thread may have a small stack, and must keep its own signal mask.
    with ThreadPoolExecutor(1, "asyncllm-open") as opener:
        try:
            engine = opener.submit(_load, settings, of_app).result()
        except StartupError as error:
            return Answer.failure(Status.STARTUP, error)
    _engines[handle := next(_handles)] = engine
    return Answer(Status.OK, handle)


def _load(settings: dict[str, Any], of_app: dict[str, Any]) -> _Engine:
    # The engine's threads inherit this mask. So a signal that the caller waits for never lands on one of them, and a
    # write to a store that has gone raises no SIGPIPE.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - _FAULTS)
    from asyncllm.blocking.engine_thread import EngineThread
    from asyncllm.llm import AsyncLLM
    from asyncllm.server.local import LocalClient

    llm = AsyncLLM(**settings)
    try:
        client = LocalClient(llm, **of_app)
    except BaseException:
        llm.shutdown()
        raise
    return _Engine(llm, EngineThread(llm), client)


def _close(handle: int) -> None:
    with _lock:
        thread = _find_engine(handle).thread
        del _engines[handle]
        for one in [one for one, request in _requests.items() if request.thread is thread]:
            del _requests[one]
    thread.close()


def _submit(engine: int, route: str, body: bytes) -> Answer:
    with _lock:
        found = _find_engine(engine)
        from asyncllm.capi.request import Request

        _requests[handle := next(_handles)] = Request(*found, route, body)
    return Answer(Status.OK, handle)


def _wait(handle: int, milliseconds: int, for_events: bool) -> Answer:
    seconds = None if milliseconds < 0 else min(milliseconds / 1000, threading.TIMEOUT_MAX)
    answer = _find_request(handle).wait(seconds, for_events)
    if answer.status not in (Status.EVENT, Status.TIMEOUT):
        with _lock:
            _requests.pop(handle, None)
    return answer


def _find_engine(handle: int) -> _Engine:
    if (engine := _engines.get(handle)) is None:
        raise _ClosedError("this engine is not open")
    return engine


def _find_request(handle: int) -> "Request":
    if (request := _requests.get(handle)) is None:
        raise _ClosedError("this request is not open: it has been waited for, or its engine was closed")
    return request
