"""Refuses requests for a host name that is not ours.

A web page can point its own name at 127.0.0.1, which is called DNS rebinding. Its browser then lets it read and write
a local server as if it were the page's own. Only the Host header shows the difference.
"""

import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncllm.server.http.errors import ErrorResponse

# No public DNS server can answer for these names, so a web page can't own them.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")


class HostCheck:
    """Middleware. With no `names`, it checks only the connections that come in on a loopback address."""

    def __init__(self, app: ASGIApp, names: Sequence[str] | None) -> None:
        self._app = app
        self._only_on_loopback = names is None
        self._patterns = [name.lower().removesuffix(".") for name in (*_LOCAL_NAMES, *(names or ()))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            return await self._app(scope, receive, send)
        message = "This server does not answer to that Host. If the name is yours, add it to --allowed-hosts"
        await ErrorResponse(HTTPException(403, message))(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if self._only_on_loopback:
            address = _as_address((scope.get("server") or ("",))[0])
            if address is None or not address.is_loopback:
                return True
        host = Headers(scope=scope).get("host", "localhost")  # a browser always sends one
        name = re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)
        return any(fnmatchcase(name, one) for one in self._patterns) or _as_address(name.strip("[]")) is not None


def _as_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
