"""How each API writes a failure: as a response's body, and as the end of a stream."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Literal, NamedTuple, NotRequired, TypedDict

import msgspec
from starlette.types import Scope

from asyncllm.server.http.response_writer import DATA, ServerSentEvent, named_event

DONE = DATA, msgspec.Raw(b"[DONE]")  # ends every stream of OpenAI's completions and chats

_OPENAI_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Failure(NamedTuple):
    status: int
    message: str
    parameter: str | None = None
    prompt_is_too_long: bool = False

    @property
    def kind(self) -> str:
        return _OPENAI_TYPES.get(self.status) or HTTPStatus(self.status).phrase


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(TypedDict):
    error: ErrorDetails


class AnthropicErrorDetails(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetails


class ErrorShape(NamedTuple):
    body_type: type
    body: Callable[[Failure], Mapping[str, object]]
    last_events: Callable[[Failure], list[ServerSentEvent]]


def _openai_body(failure: Failure) -> ErrorBody:
    details = ErrorDetails(message=failure.message, type=failure.kind, param=failure.parameter, code=failure.status)
    return {"error": details}


def _anthropic_body(failure: Failure) -> AnthropicErrorBody:
    # Claude Code looks for these words to learn that it must compact its conversation.
    message = "prompt is too long: " * failure.prompt_is_too_long + failure.message
    error = AnthropicErrorDetails(type=_ANTHROPIC_TYPES.get(failure.status, "invalid_request_error"), message=message)
    # The SDK's tool runner first asks the server to keep the conversation. This code makes it send all of it instead.
    if failure.parameter == "thread":
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def _responses_events(failure: Failure) -> list[ServerSentEvent]:
    """The flat fields are the documented ones, but OpenAI's clients raise only if the event has an `error`."""
    flat = {"type": "error", "code": "server_error", "message": failure.message, "param": failure.parameter}
    return [named_event({**flat, **_openai_body(failure)})]


OPENAI = ErrorShape(ErrorBody, _openai_body, lambda failure: [(DATA, _openai_body(failure)), DONE])
RESPONSES = OPENAI._replace(last_events=_responses_events)
ANTHROPIC = ErrorShape(AnthropicErrorBody, _anthropic_body, lambda failure: [named_event(_anthropic_body(failure))])


def error_shape(path: str) -> ErrorShape:
    """The path decides, since a request may be refused for its key or its size before any route has seen it."""
    if path.startswith("/v1/messages"):
        return ANTHROPIC
    return RESPONSES if path.startswith("/v1/responses") else OPENAI


def route_path(scope: Scope) -> str:
    """The request's path, without the prefix that the app is served under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path
