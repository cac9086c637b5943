"""What must hold for chat completions, Responses and Messages alike."""

import json
import random

import anthropic
import openai
import pytest

from asyncllm.server.anthropic.request import MessagesRequest
from asyncllm.server.responses.request import ResponsesRequest
from tests.server.api.support import CITY, QUESTION, ZURICH, anthropic_client
from tests.server.conftest import serving

CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": CITY}


def conversation(route, system="Be brief.", result="Sunny"):
    """One tool loop, in the words of each API."""
    ask, common = {"role": "user", "content": QUESTION}, {"temperature": 0, "ignore_eos": True}
    if route == CHAT:
        call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ZURICH}}
        asked = {"role": "assistant", "reasoning": "Hmm.", "content": "Wait.", "tool_calls": [call]}
        told = {"role": "tool", "tool_call_id": "c1", "content": result}
        messages = [{"role": "system", "content": system}, ask, asked, told]
        return common | {"messages": messages, "tools": [{"type": "function", "function": WEATHER}], "max_tokens": 12}
    if route == RESPONSES:
        items = [
            ask,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": ZURICH},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ]
        tools = [{"type": "function", "strict": False, **WEATHER}]
        return common | {"instructions": system, "input": items, "tools": tools, "max_output_tokens": 12}
    asked = [
        {"type": "thinking", "thinking": "Hmm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": json.loads(ZURICH)},
    ]
    told = [{"type": "tool_result", "tool_use_id": "c1", "content": result}]
    messages = [ask, {"role": "assistant", "content": asked}, {"role": "user", "content": told}]
    tools = [{"input_schema": CITY, "name": "weather", "description": WEATHER["description"]}]
    return common | {"system": system, "messages": messages, "tools": tools, "max_tokens": 12}


async def answer(served, route, **options):
    """Its text, and how many tokens of its prompt were computed and cached."""
    response = await served.http.post(route, content=json.dumps(conversation(route, **options)))
    body = response.raise_for_status().json()
    usage = body["usage"]
    if route == MESSAGES:
        return body["content"][-1]["text"], usage["input_tokens"], usage["cache_read_input_tokens"]
    if route == CHAT:
        text, total = body["choices"][0]["message"]["content"], usage["prompt_tokens"]
    else:
        text, total = body["output"][-1]["content"][0]["text"], usage["input_tokens"]
    cached = (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]
    return text, total - cached, cached


@pytest.mark.parametrize("model", ["thinker", "real_model"])
async def test_one_conversation_has_the_same_prompt_and_text(model, request):
    async with serving(request.getfixturevalue(model)) as served:
        submitted, submit = [], served.llm.submit
        served.llm.submit = lambda prompt, *rest, **more: submitted.append(prompt) or submit(prompt, *rest, **more)
        texts, computed, _ = zip(*[await answer(served, route) for route in ROUTES], strict=True)
    assert submitted[0] == submitted[1] == submitted[2]
    assert texts[0] == texts[1] == texts[2] != ""
    assert computed[1] == computed[2] <= 16 < computed[0]


async def test_a_billing_line_does_not_reach_the_prompt(served, script):
    for number, route in enumerate(ROUTES):
        line = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={number:05};"
        await answer(served, route)
        for joint in ("\n", " ", ""):
            await answer(served, route, system=f"{line}{joint}Be brief.")
        if route != RESPONSES:
            await answer(served, route, system=[{"type": "text", "text": text} for text in (line, "Be brief.")])
    assert len(set(script.prompts)) == 1
    await answer(served, MESSAGES, system=f"What does {line} mean?")
    assert line in script.prompts[-1]


@pytest.mark.parametrize("route", ROUTES)
async def test_half_a_surrogate_pair_is_replaced(served, script, route):
    await answer(served, route, result="😀 \ud83d \\ud83d \ude00\ud83d😀" * 40)
    assert "😀 \ufffd \\ud83d \ufffd\ufffd😀" * 40 in script.prompts[-1]
    refused = await served.http.post(route, content=json.dumps(conversation(route) | {"cache_salt": "a\ud83d"}))
    assert refused.status_code == 400
    assert "cache_salt" in refused.text


async def test_half_a_pair_in_the_arguments_of_an_earlier_call_stays_escaped(served, script):
    body = conversation(RESPONSES)
    body["input"][3]["arguments"] = '{"city": "Z\\ud83d"}'
    (await served.http.post(RESPONSES, json=body)).raise_for_status()
    assert "ud83d" in script.prompts[-1]


@pytest.mark.parametrize("ending", ["abort", "shutdown"])
async def test_a_stream_that_is_cut_short_ends_in_its_apis_error(served, ending):
    endless = {"extra_body": {"ignore_eos": True}, "model": "tiny", "stream": True}
    async with anthropic_client(served) as claude:
        ask, named = [{"role": "user", "content": "a"}], {"X-Request-Id": "it"}
        message = await claude.messages.create(messages=ask, max_tokens=4000, extra_headers=named, **endless)
        response = await served.client.responses.create(input=ask, extra_headers=named, **endless)
        await (served.llm.abort(["msg_it-0", "response-it-0"]) if ending == "abort" else served.llm.aclose())
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            [event async for event in message]
        last = [event async for event in response][-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


async def test_a_model_is_found_by_a_name_with_slashes(thinker):
    async with serving(thinker, served_model_name=["org/tiny"]) as served:
        assert await served.client.models.retrieve("org/tiny") == (await served.client.models.list()).data[0]
        with pytest.raises(openai.NotFoundError):
            await served.client.models.retrieve("org/other")


def places(value):
    """Each container in `value`, with each of its keys."""
    for key in value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(("route", "kind"), [(RESPONSES, ResponsesRequest), (MESSAGES, MessagesRequest)])
async def test_no_odd_value_anywhere_gives_a_500(served, route, kind):
    odd = [None, True, -1, 10**30, "", "\0é", "custom", "namespace", [], [None], [{}], {}, {"type": []}]
    rng = random.Random(0)
    for _ in range(300):
        body = json.loads(json.dumps(conversation(route)))
        fields = [(body, name) for name in kind.__struct_fields__ if not name.startswith("max_")]
        container, key = rng.choice([*(one for one in places(body) if not str(one[1]).startswith("max_")), *fields])
        container[key] = rng.choice(odd)
        response = await served.http.post(route, json=body)
        assert response.status_code in (200, 400, 404), body
