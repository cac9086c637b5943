import json

import anthropic
import jsonschema
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as BetaParams
from pydantic import TypeAdapter

from asyncllm.server.anthropic.request import MessagesRequest
from tests.server.api.support import CITY, FULL_ANSWER, QUESTION, ZURICH, anthropic_client, call, named_events
from tests.server.conftest import serving

ROUTE = "/v1/messages"
ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {"type": "object"}}]


def summary(message):
    shown = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, shown[block.type])) for block in message.content], message.stop_reason


async def create(claude, messages=ASK, **fields):
    """The whole message. It checks that the official client adds up a stream to the same one."""
    options = {"model": "tiny", "max_tokens": 300, "messages": messages, "extra_body": {"seed": 0}} | fields
    whole = await claude.messages.create(**options)
    async with claude.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    assert (summary(streamed), streamed.stop_sequence) == (summary(whole), whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


async def test_an_answer_is_blocks_that_the_next_turn_takes_back(claude, script):
    script.answer = FULL_ANSWER
    message = await create(claude, tools=TOOLS)
    blocks = [("thinking", "Hmm."), ("text", "Let me look."), ("tool_use", {"city": "Zürich"}), ("tool_use", {})]
    assert summary(message) == (blocks, "tool_use")
    weather, time = message.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": time.id, "content": "no clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": weather.id, "content": [{"type": "text", "text": "Sunny"}]},
        {"type": "text", "text": "Go on."},
    ]
    script.answer = "It is sunny."
    history = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert summary(await create(claude, history, tools=TOOLS)) == ([("text", "It is sunny.")], "end_turn")
    assert script.prompts[-1] == (
        f"{script.prompts[0]}(Hmm.)Let me look.{call('weather', ZURICH)}{call('time', '{}')}<|im_end|>"
        "<|im_start|>tool: Sunny<|im_end|><|im_start|>tool: Error: no clock<|im_end|>"
        "<|im_start|>user: Go on.<|im_end|><|im_start|>assistant: "
    )


async def test_bodies_and_events_fit_the_official_types(served, script):
    script.answer, body = FULL_ANSWER, {"messages": ASK, "tools": TOOLS}
    Message.model_validate((await served.http.post(ROUTE, json=body)).json(), strict=True)
    events = await named_events(served, ROUTE, **body)
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    frame = [(event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert frame == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


async def test_each_way_to_stop(claude, script):
    script.answer = "One, two, three."
    stopped = await create(claude, stop_sequences=["two"])
    assert (*summary(stopped), stopped.stop_sequence) == ([("text", "One, ")], "stop_sequence", "two")
    assert summary(await create(claude, max_tokens=3)) == ([("text", "One")], "max_tokens")
    assert summary(await create(claude, stop_sequences=["One"])) == ([("text", "")], "stop_sequence")


async def test_arguments_that_are_not_json_cannot_pass_for_a_call_with_none(served, claude, script):
    script.answer = call("weather", '{"city": Paris}')
    assert summary(await create(claude, tools=TOOLS))[0] == [("tool_use", {"INVALID_JSON": '{"city": Paris}'})]
    script.answer = call("weather", ZURICH)
    cut_off = [("tool_use", {"INVALID_JSON": '{"cit'})], "max_tokens"
    assert summary(await create(claude, tools=TOOLS, max_tokens=40)) == cut_off
    eager = [TOOLS[0] | {"eager_input_streaming": True}]
    events = await named_events(served, ROUTE, messages=ASK, tools=eager, max_tokens=40)
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in events) == '{"cit'


async def test_tool_choice_and_output_format_are_enforced(claude):
    off = {"thinking": {"type": "disabled"}}
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        message = await create(claude, tools=TOOLS[:1], tool_choice=choice, **off)
        (block,) = message.content
        assert (block.name, block.input.keys(), message.stop_reason) == ("weather", {"city"}, "tool_use")
    message = await create(claude, output_config={"format": {"type": "json_schema", "schema": CITY}}, **off)
    jsonschema.validate(json.loads(message.content[0].text), CITY)


async def test_omitted_thinking_still_reaches_the_next_turn(claude, script):
    script.answer = "<think>Zürich is Swiss.</think>Yes."
    message = await create(claude, thinking={"type": "adaptive", "display": "omitted"})
    assert summary(message)[0] == [("thinking", ""), ("text", "Yes.")]
    foreign = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "", "signature": "eA=="}]
    await create(claude, [*ASK, {"role": "assistant", "content": [*foreign, *message.content]}, *ASK])
    assert "assistant: (Zürich is Swiss.)Yes." in script.prompts[-1]


async def test_a_result_whose_status_is_failed_is_an_error(claude, script):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no clock", "status": "failed"}
    await create(claude, **asking(result), max_tokens=1)
    assert "tool: Error: no clock" in script.prompts[-1]


async def test_the_thoughts_of_one_message_are_joined(claude, script):
    thoughts = [{"type": "thinking", "thinking": text, "signature": ""} for text in ("One.", "Two.")]
    await create(claude, [*ASK, {"role": "assistant", "content": thoughts}, *ASK], max_tokens=1)
    assert "(One.\n\nTwo.)" in script.prompts[-1]


async def test_a_final_message_from_the_assistant_is_continued(claude, script):
    await create(claude, [*ASK, {"role": "assistant", "content": "It is"}], max_tokens=1)
    assert script.prompts[-1].endswith("assistant: It is")


async def test_a_system_message_may_expire_or_change_the_effort(served, script):
    once = {"role": "system", "content": "Just now.", "clear_at": "next_user_message"}
    unthinking = {"role": "system", "output_config": {"effort": "none"}}
    for messages in ([*ASK, once], [*ASK, once, *ASK, unthinking]):
        body = {"messages": messages, "max_tokens": 1, "output_config": {"effort": "high"}}
        (await served.http.post(ROUTE, json=body)).raise_for_status()
    assert [(prompt.count("system"), "</think>" in prompt) for prompt in script.prompts] == [(1, False), (0, True)]


async def test_tokens_are_counted_as_a_message_would_use_them_and_past_the_context(claude):
    fields = {"model": "tiny", "messages": ASK, "system": "Be brief.", "tools": TOOLS}
    counted = (await claude.messages.count_tokens(**fields)).input_tokens
    first, second = [(await claude.messages.create(**fields, max_tokens=1)).usage for _ in range(2)]
    assert (first.input_tokens, first.cache_read_input_tokens) == (counted, 0)
    assert second.input_tokens + second.cache_read_input_tokens == counted
    assert 0 < second.input_tokens <= 16
    fields["system"] = "a" * 100_000
    assert (await claude.messages.count_tokens(**fields)).input_tokens == counted - len("Be brief.") + 100_000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await claude.messages.create(**fields, max_tokens=1)


async def test_the_fields_that_claude_code_sends_are_accepted(served, script):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = {
        "model": "tiny",
        "max_tokens": 64000,
        "system": [{"type": "text", "text": "You are an agent.", **cached}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]},
            {"role": "system", "content": "Mind the date."},
        ],
        "tools": [TOOLS[0] | {"defer_loading": True, "input_examples": [{"city": "Paris"}]}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    script.answer = "Hello."
    assert (await named_events(served, f"{ROUTE}?beta=true", **body))[-1] == {"type": "message_stop"}
    assert all(text in script.prompts[0] for text in ("You are an agent.", "Mind the date.", "Examples of its input"))


def asking(*content):
    return {"messages": [{"role": "user", "content": [*content]}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSED = [
    (asking(IMAGE), "messages[0].content must be text: this server takes no images"),
    (asking({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "no images"),
    (
        asking({"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}),
        "citations",
    ),
    (asking({"type": "tool_use", "id": "a", "name": "b", "input": {}}), "blocks that the user can send"),
    (asking({"type": "text"}), "messages[0].content"),
    (asking(*[{"type": "tool_result", "tool_use_id": "a"}] * 16385), "at most 16384"),
    (asking({"type": "tool_result", "tool_use_id": "a", "status": "running"}), "running"),
    ({"messages": []}, "messages"),
    ({"system": [IMAGE]}, "system must be text"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ({"tools": [{"input_schema": CITY}]}, "tools[0].name"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
    ({"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
    ({"stop": ["a"]}, "use stop_sequences"),
    ({"stop_sequences": [""]}, "stop_sequences"),
    ({"messages": [*ASK, {"role": "assistant", "tool_calls": [{}]}]}, "as tool_use blocks"),
    ({"tools": [{"name": "a", "parameters": CITY}]}, "as input_schema"),
    ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
    ({"text": {"format": {"type": "json_object"}}}, "text is not supported"),
    ({"n": 2}, "n is not supported"),
    ({"max_tokens": 0}, "max_tokens"),
]


async def test_what_would_change_the_answer_is_refused_by_name_before_the_stream_opens(served):
    for fields, words in REFUSED:
        response = await served.http.post(ROUTE, json={"messages": ASK, "stream": True} | fields)
        assert response.status_code == 400, fields
        message = response.json()["error"]["message"]
        assert response.json() == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        assert words in message


async def test_the_tool_runner_goes_on_without_a_thread(claude, script):
    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """Tells the weather."""
        script.answer = "It is sunny."
        return f"Sunny in {city}"

    script.answer = call("weather", ZURICH)
    last = await claude.beta.messages.tool_runner(
        model="tiny", max_tokens=99, messages=ASK, tools=[weather]
    ).until_done()
    assert summary(last) == ([("text", "It is sunny.")], "end_turn")
    assert QUESTION in script.prompts[-1]
    assert "Sunny in Zürich" in script.prompts[-1]


def test_each_field_of_the_official_client_is_classed():
    of_billing = {"billing_policy", "fallback_credit_token", "metadata", "user_profile_id", "workspace_id"}
    of_serving = {"betas", "diagnostics", "fallbacks", "inference_geo", "server_timeout_minutes", "service_tier"}
    known = {*MessagesRequest.__struct_fields__, *MessagesRequest.unsupported}
    assert BetaParams.__annotations__.keys() - known == of_billing | of_serving | {"cache_control", "speed"}


async def test_a_key_may_come_in_either_header_and_errors_before_the_route_have_its_shape(thinker):
    request, bearer = {"model": "tiny", "max_tokens": 1, "messages": ASK}, {"Authorization": "Bearer key"}
    async with serving(thinker, {"api_keys": ["key"], "max_num_queued_reqs": 1}) as served:
        for keys in ({}, {"api_key": None, "auth_token": "key"}, {"api_key": "placeholder", "default_headers": bearer}):
            async with anthropic_client(served, **keys) as client:
                await client.messages.create(**request)
        async with anthropic_client(served, api_key="wrong") as client:
            for method in (client.messages.create, lambda max_tokens, **rest: client.messages.count_tokens(**rest)):
                with pytest.raises(anthropic.AuthenticationError) as raised:
                    await method(**request)
                assert raised.value.body["error"]["type"] == "authentication_error"
        async with anthropic_client(served) as client:
            with pytest.raises(anthropic.NotFoundError) as raised:
                await client.messages.create(**request | {"model": "other"})
            assert raised.value.body["error"]["type"] == "not_found_error"
            endless = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}
            async with client.messages.stream(**request | endless):
                with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
                    await client.messages.create(**request)
