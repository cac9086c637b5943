"""Serves /openapi.json, which is made from the routes' types, and /docs, which shows it and needs no internet."""

from collections.abc import AsyncIterator, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.responses import HTMLResponse, StreamingResponse
from starlette.routing import Route, Router

from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.routes import Operation
from asyncllm.server.openapi.document import describe_api

_SWAGGER = "fastapi_offline", "static"
# Each asset's media type, and its package and folder.
_ASSETS = {
    "swagger-ui-bundle.js": ("text/javascript", _SWAGGER),
    "swagger-ui.css": ("text/css", _SWAGGER),
    "docs.js": ("text/javascript", (__name__,)),
}
_SLICE_BYTES = 2**16


def add_docs(app: FastAPI, operations: Sequence[Operation], model_name: str, *, with_keys: bool) -> None:
    described: dict[str, Any] = {}
    html = (files(__name__) / "docs.html").read_bytes()

    async def openapi(request: Request) -> Response:
        if not described:
            described.update(describe_api(operations, app.version, model_name, with_keys))
        # A relative address would hold under any prefix, but some tools, such as schemathesis, misread one.
        servers = [{"url": request.scope.get("root_path") or "/"}]
        return Response(msgspec.json.encode(described | {"servers": servers}), media_type="application/json")

    async def docs(_: Request) -> Response:
        return HTMLResponse(html)

    app.add_route("/openapi.json", openapi)
    app.add_route("/docs", docs)
    app.mount("/docs", Router([Route(f"/{name}", partial(_send_asset, name)) for name in _ASSETS]))


async def _send_asset(name: str, _: Request) -> Response:
    """A client with no key can request an asset and never read it, so we hold no file open and charge the buffers."""
    charge, content = current_charge.get(), _read_asset(name)
    charge.resize(4 * _SLICE_BYTES)
    charge.has_ended_well = True

    async def slices() -> AsyncIterator[bytes]:
        for start in range(0, len(content), _SLICE_BYTES):
            yield content[start : start + _SLICE_BYTES]

    return StreamingResponse(slices(), media_type=_ASSETS[name][0])


@cache
def _read_asset(name: str) -> bytes:
    package, *folders = _ASSETS[name][1]
    return files(package).joinpath(*folders, name).read_bytes()
