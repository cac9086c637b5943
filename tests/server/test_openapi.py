"""The examples, descriptions and request schemas of /openapi.json."""

import jsonschema
import pytest

from asyncllm.server.openapi.descriptions import DESCRIPTIONS
from asyncllm.server.openapi.shapes import SHAPES
from tests.server.api.support import FAMILY
from tests.server.conftest import serving

JSON = "application/json"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture
async def served(tmp_path):
    model = FAMILY.write(tmp_path / "model")
    async with serving(model, {"allow_lora_updates": True}, served_model_name=["org/tiny"]) as served:
        yield served


@pytest.fixture
async def document(served):
    return (await served.http.get("/openapi.json")).json()


def operations(document):
    return [(method, path, one) for path, methods in document["paths"].items() for method, one in methods.items()]


def validator(document, path):
    schema = document["paths"][path]["post"]["requestBody"]["content"][JSON]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def fields(document, schema, owner=""):
    """Yields the struct, the name and the schema of every field, however deep it is."""
    if "$ref" in schema:
        owner = schema["$ref"].rpartition("/")[2]
        schema = document["components"]["schemas"][owner]
    for name, field in schema.get("properties", {}).items():
        yield owner, name, field
    for inner in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), schema.get("items")):
        yield from fields(document, inner) if inner else ()


async def test_every_request_field_and_parameter_is_described(document):
    routes = [one for *_, one in operations(document)]
    bodies = [one["requestBody"]["content"][JSON]["schema"] for one in routes if "requestBody" in one]
    found = [field for body in bodies for field in fields(document, body)]
    found += [("parameter", parameter["name"], parameter) for one in routes for parameter in one.get("parameters", ())]
    assert {f"{owner}.{name}" for owner, name, field in found if not field.get("description")} == set()
    assert all(one["summary"] for one in routes)
    names = {key for owner, name, _ in found if owner for key in (name, f"{owner}.{name}")}
    assert (DESCRIPTIONS.keys() | SHAPES.keys()) - names == set(), "these describe no field"


async def test_every_example_is_valid_gets_a_200_and_has_a_length_limit(tiny_model, adapter):
    async with serving(tiny_model, {"allow_lora_updates": True}, enable_lora=True) as served:
        document, stored = (await served.http.get("/openapi.json")).json(), {}
        for method, path, operation in operations(document):
            given = {one["name"]: one["example"] for one in operation.get("parameters", ()) if one["in"] == "path"}
            body = operation["requestBody"]["content"][JSON]["example"] if "requestBody" in operation else None
            if body:
                validator(document, path).validate(body)
                body |= {"lora_path": adapter.lora_path} if "lora_path" in body else {}  # the reader's to fill in
            if "text/event-stream" in operation["responses"]["200"]["content"]:
                assert body.get("max_tokens", body.get("max_output_tokens")) <= 32, path
            response = await served.http.request(method, path.format_map(given | stored), json=body)
            needs_a_head = path.endswith(("rerank", "score", "classify")) and "no score head" in response.text
            assert response.status_code == 200 or needs_a_head, (path, response.text)
            if path == "/v1/responses":
                stored = {"response_id": response.json()["id"]}


def text(kind="text"):
    return {"type": kind, "text": "a"}


FUNCTION = {"type": "function", "function": {"name": "f"}}
CHAT = {
    "messages": [
        {"role": "developer", "content": text()},
        {"role": "user", "content": ["a", text()], "name": "Ann"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": ""}}]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}], "reasoning": None},
        {"role": "tool", "content": []},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}], "tool_calls": None},
        {"role": "user", "content": "a"},
    ],
    "tools": [{"function": {"name": "f", "description": None, "parameters": CITY, "strict": None}}],
}
RESPONSES = {
    "input": [
        {"role": "developer", "content": text("input_text")},
        {"type": "message", "role": "user", "content": ["a", text("input_text")], "id": "msg_1"},
        {"type": "reasoning", "summary": [text("summary_text")], "content": None, "encrypted_content": None},
        {"type": None, "role": "assistant", "content": [text("output_text"), {"type": "refusal", "refusal": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}", "namespace": None},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a", "namespace": "space"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
        {"type": "custom_tool_call_output", "output": [text("input_text")]},
    ],
    "tools": [
        {"type": "function", "name": "f", "description": None, "parameters": None, "strict": None},
        {"type": "namespace", "name": "space", "tools": [{"type": "custom", "name": "g", "format": {"type": "text"}}]},
    ],
}
MESSAGES = {
    "system": [text() | {"cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": [text(), {"type": "document", "source": {"type": "text", "data": "a"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a", "signature": ""},
                {"type": "redacted_thinking", "data": "a"},
                *({"type": "tool_use", "id": one, "name": "f", "input": {}} for one in "12"),
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1"},
                {"type": "tool_result", "tool_use_id": "2", "content": [{"type": "tool_reference", "tool_name": "f"}]},
            ],
        },
    ],
    "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{}]}, {"name": "g", "type": None}],
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
# For each route: a body with every form of its conversation, changes that the server accepts, and some that it refuses.
REQUESTS = {
    "/v1/chat/completions": (
        CHAT | {"max_tokens": 1},
        [
            {"tool_choice": FUNCTION},
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
            {"tools": None, "structured_outputs": {"choice": ["a"], "json": None, "disable_fallback": True}},
        ],
        [{"messages": IMAGE}, {"tools": [{"name": "f"}]}, {"response_format": {"type": "json_schema"}}],
    ),
    "/v1/responses": (
        RESPONSES | {"max_output_tokens": 1},
        [
            {"tool_choice": {"type": "custom", "name": "g", "namespace": "space"}},
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}},
            {"text": {"format": {"type": "json_schema", "schema": CITY}}},
        ],
        [{"input": IMAGE}, {"input": [{"type": "function_call"}]}, {"tools": [{"type": "web_search"}]}],
    ),
    "/v1/messages": (
        MESSAGES | {"max_tokens": 1},
        [{"tool_choice": {"type": "tool", "name": "f"}}],
        [{"messages": IMAGE}, {"system": [{"type": "text"}]}, {"tools": [{"type": "bash_20250124", "name": "bash"}]}],
    ),
}


async def test_the_schemas_and_the_server_agree_on_what_a_request_is(served, document):
    for path, (body, accepted, refused) in REQUESTS.items():
        for changes, is_right in (([{}, *accepted], True), (refused, False)):
            for change in changes:
                response = await served.http.post(path, json=body | change)
                verdicts = response.status_code == 200, validator(document, path).is_valid(body | change)
                assert verdicts == (is_right, is_right), (path, change, response.text)
