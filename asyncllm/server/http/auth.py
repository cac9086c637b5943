"""API keys. A route needs one unless it is listed here, so a new route is never open by oversight."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncllm.server.http.error_shapes import route_path
from asyncllm.server.http.errors import ErrorResponse

# The routes that probes, scrapers and browsers fetch without a key. None of them computes or changes anything.
_OPEN = re.compile(r"GET /(health|ping|load|metrics|version|openapi\.json|docs|(docs|page)/[\w.-]+)?|POST /ping")


def is_open(method: str, path: str) -> bool:
    return bool(_OPEN.fullmatch(f"{'GET' if method == 'HEAD' else method} {path}"))


class KeyCheck:
    """Middleware. It compares digests, so that the time taken tells nothing of a key, not even its length."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Keys are stripped because HTTP drops the white space around a header's value, so no client could send it.
        self._digests = [hashlib.sha256(key.strip().encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            return await self._app(scope, receive, send)
        message = "Send a valid key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'"
        await ErrorResponse(HTTPException(401, message, {"WWW-Authenticate": "Bearer"}))(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if is_open(scope.get("method", ""), route_path(scope)):
            return True
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, with a placeholder in one of them.
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        given = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        return sum(hmac.compare_digest(one, digest) for one in given for digest in self._digests) > 0
