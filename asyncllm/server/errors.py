"""Every failure as OpenAI's error body."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from asyncllm.errors import EngineDeadError, EngineGenerateError, VLLMValidationError

logger = logging.getLogger(__name__)

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def error_body(error: BaseException) -> dict[str, Any]:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    message, parameter = str(error), None
    match error:
        case VLLMValidationError():
            status, parameter = 400, error.parameter
        case HTTPException():
            status, message = error.status_code, error.detail
        case EngineDeadError():
            status = 503
        case EngineGenerateError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "The server failed on this request; its log has the cause"
    kind = _TYPES.get(status) or HTTPStatus(status).phrase
    return {"error": {"message": message, "type": kind, "param": parameter, "code": status}}


def error_response(error: BaseException, headers: Mapping[str, str] | None = None) -> Response:
    body = error_body(error)
    return JsonResponse(body, body["error"]["code"], headers)
