"""Makes the OpenAPI document from the routes' types, and from the tables beside this file."""

from collections.abc import Iterable, Sequence

import msgspec
import msgspec.inspect
from starlette.routing import compile_path

from asyncllm.server.api.fields import Json
from asyncllm.server.http.auth import is_open
from asyncllm.server.http.error_shapes import error_shape
from asyncllm.server.http.routes import Operation
from asyncllm.server.openapi.descriptions import DESCRIPTIONS
from asyncllm.server.openapi.examples import BODIES, path_parameters
from asyncllm.server.openapi.shapes import SHAPES

_INTRODUCTION = (
    "OpenAI's API with vLLM's additions, and Anthropic's Messages. Open a route, and press **Execute** to send its "
    "example. Its **Schema** tab describes each field. A sampling field that is left out takes the model's own default."
)
# A route is in the first group that has a start of its path.
_GROUPS = {
    "OpenAI": ("/v1/completions", "/v1/chat", "/v1/embeddings", "/v1/models", "/v1/responses"),
    "Anthropic": ("/v1/messages",),
    "Tokens": ("/tokenize", "/detokenize"),
    "Operations": ("/",),
}


def describe_api(operations: Sequence[Operation], version: str, model_name: str, with_keys: bool) -> Json:
    named = {kind for one in operations for kind in (one.body_type, one.response_type, one.event_type) if kind}
    kinds = [*{error_shape(one.path).body_type for one in operations}, *named]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    reference = dict(zip(kinds, references, strict=True))
    for struct in _structs(msgspec.inspect.multi_type_info([one.body_type for one in operations if one.body_type])):
        _describe_fields(struct.__name__, schemas[struct.__name__]["properties"])

    def content(kind: type | None, **more: object) -> Json:
        media_type = "text/plain" if kind is str else "application/json"
        return {media_type: {"schema": reference[kind], **more}} if kind else {}

    paths: dict[str, Json] = {}
    for one in operations:
        success: Json = {"description": "Success", "content": content(one.response_type)}
        if one.event_type:
            success["description"] += ". With `stream`, it comes as server-sent events"
            success["content"]["text/event-stream"] = {"x-chunk": reference[one.event_type]}
        failure = {"description": "Failure", "content": content(error_shape(one.path).body_type)}
        group = next(name for name, starts in _GROUPS.items() if one.path.startswith(starts))
        entry: Json = {"summary": one.summary, "tags": [group], "responses": {"200": success, "default": failure}}
        _, path, in_path = compile_path(one.path)
        parameters = [_path_parameter(name, *path_parameters(model_name)[name]) for name in in_path]
        if body := one.body_type:
            entry["requestBody"] = {"required": not body.query_fields, "content": content(body, example=BODIES[path])}
            fields = schemas[body.__name__]["properties"]
            parameters += [_query_parameter(name, fields[name]) for name in body.query_fields]
        if parameters:
            entry["parameters"] = parameters
        if with_keys and not is_open(one.method, one.path):
            entry["security"] = [{"key": []}]
        paths.setdefault(path, {})[one.method.lower()] = entry
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}} if with_keys else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "asyncllm", "version": version, "description": _INTRODUCTION},
        "paths": paths,
        "components": {"schemas": dict(sorted(schemas.items())), **schemes},
    }


def _path_parameter(name: str, description: str, example: str) -> Json:
    described = {"description": description, "example": example}
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, **described}


def _query_parameter(name: str, schema: Json) -> Json:
    return {"name": name, "in": "query", "schema": schema, "description": schema.get("description", "")}


def _structs(types: Iterable[msgspec.inspect.Type]) -> set[type]:
    """The structs among `types`, and those inside them."""
    found: set[type] = set()
    for one in types:
        match one:
            case msgspec.inspect.StructType():
                found |= {one.cls} | _structs(field.type for field in one.fields)
            case msgspec.inspect.UnionType():
                found |= _structs(one.types)
            case msgspec.inspect.ListType(item_type=inner) | msgspec.inspect.Metadata(type=inner):
                found |= _structs([inner])
    return found


def _describe_fields(struct: str, fields: dict[str, Json]) -> None:
    for name, schema in fields.items():
        own_name = f"{struct}.{name}"
        if description := DESCRIPTIONS.get(own_name) or DESCRIPTIONS.get(name):
            schema["description"] = description
        if shape := SHAPES.get(own_name) or SHAPES.get(name):
            _shape_objects(schema, shape)


def _shape_objects(schema: Json, shape: Json) -> None:
    """Adds `shape` to the plain object that a field has, which may be one of a union, or the item of a list."""
    if schema.get("type") == "object":
        schema.update(shape)
    elif "items" in schema:
        _shape_objects(schema["items"], shape)
    else:
        for choice in schema.get("anyOf", ()):
            _shape_objects(choice, shape)
