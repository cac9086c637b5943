"""Which tools' names and schemas are checked, and what a refusal says."""

import json

import pytest

from tests.server.conftest import serving

TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
COLOURS = {"type": "array", "items": {"enum": ["red", "blue"]}, "uniqueItems": True, "minItems": 2}


def tool(name, schema, **more):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
async def chat(tiny_model):
    async with serving(tiny_model) as served:

        def post(tools, choice, max_tokens=1):
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": max_tokens, "seed": 0}
            return served.http.post("/v1/chat/completions", json=body | {"tools": tools, "tool_choice": choice})

        yield post


async def test_a_schema_is_refused_only_if_it_is_enforced_and_then_by_its_tools_name(chat):
    paint = tool("paint", COLOURS, strict=True)
    # We refuse the first two ourselves, and llguidance refuses the others.
    for odd, cause in [
        (tool("odd", TAGS), "uniqueItems in the property 'a'"),
        (tool("odd", {}, parameters={"type": "array"}), "the type 'object'"),
        (tool("odd", {"contains": {}}), "contains"),
        (tool("odd", {"not": {}}), "'a' is unsatisfiable"),
    ]:
        strict = odd | {"function": odd["function"] | {"strict": True}}
        for tools, choice in [([paint, odd], "auto"), ([paint, strict], "none"), ([paint, strict], named("paint"))]:
            assert (await chat(tools, choice)).status_code == 200
        for tools, choice in [([paint, strict], "auto"), ([paint, odd], "required"), ([paint, odd], named("odd"))]:
            error = (await chat(tools, choice)).json()["error"]
            assert (error["param"], error["message"][:16], cause in error["message"]) == (
                "tools",
                "function 'odd': ",
                True,
            )


async def test_a_set_of_an_enum_is_enforced_in_a_call(chat):
    answer = (await chat([tool("paint", COLOURS)], named("paint"), max_tokens=200)).json()["choices"][0]["message"]
    assert sorted(json.loads(answer["tool_calls"][0]["function"]["arguments"])["a"]) == ["blue", "red"]


async def test_a_name_matters_only_if_its_tool_can_be_called(chat):
    tools = [tool("paint", {}), tool('Look "it" up! 查找', {}), tool("", {}), tool("", {})]
    assert [(await chat(tools, choice)).status_code for choice in ("none", named("paint"), "auto")] == [200, 200, 400]
