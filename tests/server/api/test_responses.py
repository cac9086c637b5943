import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from asyncllm.server.responses import history
from asyncllm.server.responses.request import ResponsesRequest
from tests.server.api.support import CITY, FULL_ANSWER, QUESTION, ZURICH, call, named_events
from tests.server.conftest import serving

ROUTE = "/v1/responses"
ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [
    {"type": "function", "name": "weather", "parameters": CITY, "strict": False},
    {"type": "function", "name": "time", "parameters": None, "strict": None},
]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__sky", "description": "About the sky.", "tools": TOOLS},
]
CODEX_ANSWER = call("apply_patch", json.dumps({"input": 'a "b"\n'})) + call("mcp__sky.weather", ZURICH)


def summary(response):
    def shown(item):
        if item.type in ("message", "reasoning"):
            return "".join(part.text for part in item.content)
        return item.namespace, item.name, item.input if item.type == "custom_tool_call" else item.arguments

    return [(item.type, shown(item)) for item in response.output], response.status


async def create(served, given=QUESTION, extra_body=None, **fields):
    """The whole response. It checks that a stream ends in the same one, and that its deltas add up to it."""
    options = {"model": "tiny", "input": given, "max_output_tokens": 300, **fields}
    options["extra_body"] = {"seed": 0} | (extra_body or {})
    whole = await served.client.responses.create(**options)
    async with served.client.responses.stream(**options) as stream:
        events = [event async for event in stream]
    assert summary(events[-1].response) == summary(whole)
    for index, (_, shown) in enumerate(summary(whole)[0]):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(deltas) == (shown if isinstance(shown, str) else shown[-1])
    return whole


def results(response):
    calls = [item for item in response.output if item.type.endswith("_call")]
    return [{"type": f"{item.type}_output", "call_id": item.call_id, "output": f"Did {item.name}"} for item in calls]


async def test_the_three_ways_to_go_on_from_an_answer_give_one_prompt(served, script):
    script.answer = FULL_ANSWER
    first = await create(served, tools=TOOLS, instructions="Be brief.")
    calls = [("function_call", (None, "weather", ZURICH)), ("function_call", (None, "time", "{}"))]
    assert summary(first) == ([("reasoning", "Hmm."), ("message", "Let me look."), *calls], "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == len("Hmm.")

    script.answer, fields = "Sunny.", {"tools": TOOLS, "instructions": "Be brief."}
    kinds = ("item_reference", None, "item_reference", None)
    references = [{"type": kind, "id": item.id} for kind, item in zip(kinds, first.output, strict=True)]
    await create(served, [*ASK, *first.output, *results(first)], **fields)
    await create(served, [*ASK, *references, *results(first)], **fields)
    second = await create(served, results(first), previous_response_id=first.id, **fields)
    (prompt,) = set(script.prompts[2:])
    assert prompt == (
        f"{script.prompts[0]}(Hmm.)Let me look.{call('weather', ZURICH)}{call('time', '{}')}<|im_end|>"
        "<|im_start|>tool: Did weather<|im_end|><|im_start|>tool: Did time<|im_end|><|im_start|>assistant: "
    )
    await create(served, "Thanks.", previous_response_id=second.id, **fields)
    assert script.prompts[-1] == f"{prompt}Sunny.<|im_end|><|im_start|>user: Thanks.<|im_end|><|im_start|>assistant: "
    await create(served, "Thanks.", previous_response_id=second.id)
    assert "Be brief." not in script.prompts[-1]


async def test_custom_tools_and_namespaces_are_functions_to_the_model(served, script):
    script.answer = CODEX_ANSWER
    first = await create(served, tools=CODEX_TOOLS)
    patch, weather = (None, "apply_patch", 'a "b"\n'), ("mcp__sky", "weather", ZURICH)
    assert summary(first) == ([("custom_tool_call", patch), ("function_call", weather)], "completed")
    assert [script.prompts[0].count(text) for text in ("About the sky.", "lark grammar", "mcp__sky.time")] == [1, 1, 1]
    await create(served, [*ASK, *first.output, *results(first)], tools=CODEX_TOOLS)
    assert script.prompts[-1].startswith(script.prompts[0] + CODEX_ANSWER)


async def test_bodies_and_events_fit_the_official_types(served, script):
    for script.answer, tools in ((FULL_ANSWER, TOOLS), (CODEX_ANSWER, CODEX_TOOLS)):
        body = {"input": ASK, "tools": tools}
        Response.model_validate((await served.http.post(ROUTE, json=body)).json())
        events = await named_events(served, ROUTE, **body)
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        assert [event["sequence_number"] for event in events] == [*range(len(events))]
        assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]


async def test_an_answer_that_is_cut_off_is_incomplete_and_the_chat_goes_on(served, script):
    script.answer = call("weather", ZURICH)
    cut = await create(served, tools=TOOLS, max_output_tokens=40)
    assert summary(cut) == ([("function_call", (None, "weather", '{"cit'))], "incomplete")
    assert (cut.incomplete_details.reason, cut.output[0].status) == ("max_output_tokens", "incomplete")
    assert (await create(served, results(cut), tools=TOOLS, previous_response_id=cut.id)).status == "completed"


async def test_tool_choice_and_text_format_are_enforced(served):
    off = {"reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    weather = {"type": "function", "name": "weather"}
    for choice in (weather, {"type": "allowed_tools", "mode": "required", "tools": [weather]}):
        (item,) = (await create(served, tools=TOOLS, tool_choice=choice, **off)).output
        assert (item.name, json.loads(item.arguments).keys()) == ("weather", {"city"})
    answer = await create(served, text={"format": {"type": "json_schema", "name": "city", "schema": CITY}}, **off)
    jsonschema.validate(json.loads(answer.output_text), CITY)


async def test_a_stored_response_is_read_and_deleted_and_its_id_is_not_the_requests(served):
    responses, fields = served.client.responses, {"model": "tiny", "input": "a", "max_output_tokens": 2}
    first, again = [await responses.create(**fields, extra_headers={"X-Request-Id": "mine"}) for _ in range(2)]
    assert first.id != again.id
    assert await responses.retrieve(first.id) == first
    second = await responses.create(**fields, previous_response_id=first.id)
    await responses.delete(first.id)
    unstored = await responses.create(**fields, store=False)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(gone.id)
    for gone in (first, second, unstored):
        with pytest.raises(openai.BadRequestError) as raised:
            await responses.create(**fields, previous_response_id=gone.id)
        assert raised.value.param == "previous_response_id"


async def test_a_response_is_continued_only_under_its_own_salt(served):
    first = await create(served, max_output_tokens=2, extra_body={"cache_salt": "a"})
    for going_on in ({"previous_response_id": first.id}, {"input": [{"id": first.output[0].id}, *ASK]}):
        for salt, status in (("a", 200), ("b", 400), (None, 400)):
            body = {"input": "a", "max_output_tokens": 1, "cache_salt": salt} | going_on
            assert (await served.http.post(ROUTE, json=body)).status_code == status


async def test_the_store_is_bounded(thinker):
    async with serving(thinker, {"response_store_bytes": 5000}) as served:
        body = {"input": "a" * 500, "max_output_tokens": 1}
        ids = [(await served.http.post(ROUTE, json=body)).json()["id"] for _ in range(4)]
        assert [(await served.http.get(f"{ROUTE}/{one}")).status_code for one in ids] == [404, 404, 200, 200]


async def test_references_cannot_grow_past_the_size_of_a_body(served, monkeypatch):
    item = (await create(served, max_output_tokens=2)).output[0]
    monkeypatch.setattr(history, "MAX_BODY_BYTES", 1000)
    assert (await served.http.post(ROUTE, json={"input": [{"id": item.id}] * 20})).status_code == 413


async def test_the_fields_that_codex_sends_are_accepted(served, script):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}], "encrypted_content": "x"}
    body = {
        "instructions": "You are an agent.",
        "input": [
            message("developer", "input_text", "Ask first."),
            message("user", "input_text", "Hi"),
            thought | {"content": None},
            message("assistant", "output_text", "Hello") | {"phase": "final_answer"},
            message("user", "input_text", "Go on"),
        ],
        "tools": CODEX_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-thread",
        "client_metadata": {"a": "b"},
    }
    script.answer = "Done."
    assert (await named_events(served, ROUTE, **body))[-1]["type"] == "response.completed"
    assert all(text in script.prompts[0] for text in ("You are an agent.", "Ask first.", "(Easy.)Hello"))


IMAGE = {"type": "input_image", "image_url": "data:,"}
REFUSED = [
    ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "no images"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]}, "input", "input_image"),
    ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
    ({"input": [{"type": "function_call", "name": "a"}]}, "input", "each field that a function_call needs"),
    ({"input": [{"id": "msg_other"}]}, "input", "'msg_other' is not found"),
    ({"input": []}, "input", "from 1 to"),
    ({"input": "a" * 5000}, "input", "maximum context length"),
    ({"tools": [{"type": "web_search"}]}, "tools", 'web_search = "disabled"'),
    ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0]", "of the form"),
    ({"tools": [{"type": "namespace", "name": "a" * 129, "tools": TOOLS}]}, "tools[0].name", "at most 128"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ({"text": {"format": {"type": "xml"}}}, "text.format", "xml"),
    ({"text": {"verbosity": "low"}}, "text", "verbosity"),
    ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ({"background": True}, "background", "not supported"),
    ({"conversation": "conv_1"}, "conversation", "not supported"),
    ({"prompt": {"id": "a"}}, "prompt", "not supported"),
    ({"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "input", "function_call items"),
    ({"tools": [{"type": "function", "name": "a", "input_schema": CITY}]}, "tools[0]", "as parameters"),
    ({"stop_sequences": ["a"]}, "stop_sequences", "use stop"),
    ({"output_config": {"effort": "low"}}, "output_config", "not supported"),
    ({"max_tokens": 5}, "max_tokens", "use max_output_tokens"),
    ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "use reasoning.effort"),
]


async def test_what_would_change_the_answer_is_refused_by_name_before_the_stream_opens(served):
    for fields, parameter, words in REFUSED:
        response = await served.http.post(ROUTE, json={"input": "a", "stream": True} | fields)
        assert response.status_code == 400, fields
        assert response.json()["error"]["param"] == parameter
        assert words in response.json()["error"]["message"]


def test_each_field_of_the_official_client_is_classed():
    of_billing = {"access_programs", "safety_identifier", "service_tier", "storage_routing", "user"}
    of_speed = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"}
    # These act only on what is refused anyway: background work, images, hosted tools and a prompt that is too long.
    idle = {"background_options", "image", "max_tool_calls", "truncation"}
    known = {*ResponsesRequest.__struct_fields__, *ResponsesRequest.unsupported}
    assert ResponseCreateParamsStreaming.__annotations__.keys() - known == of_billing | of_speed | idle
