"""Turns any exception into a status and an error body, which has OpenAI's shape."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import TypedDict

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from asyncllm.server.http.trace import current_trace
from asyncllm.types.errors import DeadEndError, EngineDeadError, EngineGenerateError, VLLMValidationError

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(TypedDict):
    error: ErrorDetails


def error_body(error: BaseException, parameter_aliases: Mapping[str, str] | None = None) -> ErrorBody:
    """`parameter_aliases` maps the engine's name for a parameter to the request's, which the error then names."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    message, parameter, trace = str(error), None, current_trace.get(None)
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
            logger.error("Request %s failed: %r", trace, message)
            status = 500
        case _:
            logger.error("Request %s failed", trace, exc_info=error)
            status, message = 500, "The server failed on this request; its log has the cause"
    kind = _TYPES.get(status) or HTTPStatus(status).phrase
    if trace:
        trace.note = f", {kind}"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": status}}


def error_response(error: BaseException, parameter_aliases: Mapping[str, str] | None = None) -> Response:
    body = error_body(error, parameter_aliases)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(msgspec.json.encode(body), body["error"]["code"], headers, "application/json")


def add_error_handlers(app: Starlette) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (HTTPException, VLLMValidationError, EngineDeadError, Exception):
        app.add_exception_handler(kind, handle)
