"""Serves /openapi.json, which is made from the routes' types, and /docs, which shows it and needs no internet."""

from collections.abc import AsyncIterator, Sequence
from functools import cache, partial
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import StreamingResponse
from starlette.routing import Route, Router, compile_path

from asyncllm.server.http.auth import is_open
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.error_shapes import error_shape
from asyncllm.server.http.routes import Operation

_ASSETS = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css"}
_SLICE_BYTES = 2**16


def add_docs(app: FastAPI, operations: Sequence[Operation], *, with_keys: bool) -> None:
    described: dict[str, Any] = {}

    async def openapi(request: Request) -> Response:
        if not described:
            described.update(_describe(operations, with_keys), info={"title": app.title, "version": app.version})
        servers = [{"url": request.scope.get("root_path") or "/"}]
        return Response(msgspec.json.encode(described | {"servers": servers}), media_type="application/json")

    async def docs(_: Request) -> Response:
        return get_swagger_ui_html(  # the addresses are relative, so that they hold under any prefix
            title=app.title,
            openapi_url="openapi.json",
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )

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

    return StreamingResponse(slices(), media_type=_ASSETS[name])


@cache
def _read_asset(name: str) -> bytes:
    return (files("fastapi_offline") / "static" / name).read_bytes()


def _describe(operations: Sequence[Operation], with_keys: bool) -> dict[str, Any]:
    named = {kind for one in operations for kind in (one.body_type, one.response_type, one.event_type) if kind}
    kinds = [*{error_shape(one.path).body_type for one in operations}, *named]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    reference = dict(zip(kinds, references, strict=True))

    def content(kind: type | None) -> dict[str, Any]:
        return {"text/plain" if kind is str else "application/json": {"schema": reference[kind]}} if kind else {}

    paths: dict[str, dict[str, Any]] = {}
    for one in operations:
        success: dict[str, Any] = {"description": "Success", "content": content(one.response_type)}
        if one.event_type:
            success["description"] += ". With `stream`, it comes as server-sent events"
            success["content"]["text/event-stream"] = {"x-chunk": reference[one.event_type]}
        failure = {"description": "Failure", "content": content(error_shape(one.path).body_type)}
        entry: dict[str, Any] = {"summary": one.summary, "responses": {"200": success, "default": failure}}
        if one.body_type:
            entry["requestBody"] = {"required": not one.body_type.query_fields, "content": content(one.body_type)}
            for name in one.body_type.query_fields:
                schema = schemas[one.body_type.__name__]["properties"][name]
                entry.setdefault("parameters", []).append({"name": name, "in": "query", "schema": schema})
        _, path, in_path = compile_path(one.path)
        for name in in_path:
            parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            entry.setdefault("parameters", []).append(parameter)
        if with_keys and not is_open(one.method, one.path):
            entry["security"] = [{"key": []}]
        paths.setdefault(path, {})[one.method.lower()] = entry
    schemes = {"key": {"type": "http", "scheme": "bearer"}} if with_keys else {}
    components = {"schemas": dict(sorted(schemas.items())), "securitySchemes": schemes}
    return {"openapi": "3.1.0", "paths": paths, "components": components}
