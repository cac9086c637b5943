"""Turns any exception into a status, a message and a response."""

import logging
from collections.abc import Mapping

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from asyncllm.server.http.error_shapes import Failure, error_shape, route_path
from asyncllm.server.http.trace import current_trace
from asyncllm.types.errors import (
    DeadEndError,
    EngineDeadError,
    EngineGenerateError,
    PromptTooLongError,
    VLLMValidationError,
)

logger = logging.getLogger(__name__)


def describe_failure(error: BaseException, parameter_aliases: Mapping[str, str] | None = None) -> Failure:
    """`parameter_aliases` maps the engine's name for a parameter to the request's, which the error then names."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    message, parameter, trace = str(error), None, current_trace.get(None)
    fields = trace.log_fields if trace else None
    match error:
        case VLLMValidationError():
            status, parameter = 400, error.parameter
            if parameter and parameter_aliases and parameter in parameter_aliases:
                message, parameter = (
                    message.replace(parameter, parameter_aliases[parameter], 1),
                    parameter_aliases[parameter],
                )
        case HTTPException():
            status, message = error.status_code, error.detail
        case DeadEndError():
            status = 400
        case EngineDeadError():
            status = 503
        case EngineGenerateError():
            logger.error("Request %s failed: %r", trace, message, extra=fields)
            status = 500
        case _:
            logger.error("Request %s failed", trace, exc_info=error, extra=fields)
            status, message = 500, "The server failed on this request; its log has the cause"
    failure = Failure(status, message, parameter, isinstance(error, PromptTooLongError))
    if trace:
        trace.failure = failure
    return failure


class ErrorResponse(Response):
    """Answers with an error, in the shape of the API that the request was for."""

    def __init__(self, error: BaseException, parameter_aliases: Mapping[str, str] | None = None) -> None:
        self._failure = describe_failure(error, parameter_aliases)
        self._extra_headers = error.headers if isinstance(error, HTTPException) else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = msgspec.json.encode(error_shape(route_path(scope)).body(self._failure))
        await Response(body, self._failure.status, self._extra_headers, "application/json")(scope, receive, send)


def add_error_handlers(app: Starlette) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return ErrorResponse(error)

    for kind in (HTTPException, VLLMValidationError, EngineDeadError, Exception):
        app.add_exception_handler(kind, handle)
