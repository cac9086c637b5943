"""Declines a request's offer to change protocols, as curl and Java make for HTTP/2 and Codex for a WebSocket.

The parser stops at the end of such a request's head, and takes all that follows to be in the new protocol. So the head
is written out again without the offer, and a new parser reads that and then the body.
"""

from collections.abc import Sequence

from starlette.exceptions import HTTPException

RawHeaders = Sequence[tuple[bytes, bytes]]


def head_without_offer(method: bytes, url: bytes, version: str, headers: RawHeaders) -> bytes:
    kept = b"".join(b"%b: %b\r\n" % (name, value) for name, value in headers if name != b"upgrade")
    return b"%b %b HTTP/%b\r\n%b\r\n" % (method, url, version.encode(), kept)


def asks_for_websocket(headers: RawHeaders) -> bool:
    return any(name == b"upgrade" and value.strip().lower() == b"websocket" for name, value in headers)


def no_websocket() -> HTTPException:
    """On a 426 Codex turns to HTTP at once. On any other status it first retries for many seconds."""
    return HTTPException(426, "This server has no WebSocket routes, so use HTTP", {"Connection": "close"})
