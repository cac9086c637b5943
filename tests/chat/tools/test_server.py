import asyncio
import json
import re

import jsonschema
import openai
import pytest

from asyncllm.chat.tools.config import MAX_TOOLS
from asyncllm.server import create_app
from asyncllm.structured import guides
from tests.chat.tools.models import FAMILIES, THINKERS, Family, each, template
from tests.server.conftest import serving
from tests.tiny_models import SPECIAL_TOKENS

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {
    "type": "object",
    "$defs": {"city": {"enum": ["Paris", "Zürich"]}},
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TIME = {"type": "function", "function": {"name": "time"}}
TOOLS = [WEATHER, TIME]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
END = SPECIAL_TOKENS.index("<|im_end|>")

ZURICH = '{"city": "Zürich"}'
FIRST, SECOND = f'{{"name": "weather", "arguments": {ZURICH}}}', '{"name": "time", "arguments": {}}'
HERMES_TEXT = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
TWO_CALLS = {
    "hermes": HERMES_TEXT,
    "hermes-text": HERMES_TEXT,
    "llama": f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{FIRST}, {SECOND}]",
    "mistral-args": f"[TOOL_CALLS]weather[ARGS]{ZURICH}[TOOL_CALLS]time[ARGS]{{}}",
}


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def summary(choice):
    return getattr(choice.message, "reasoning", None), choice.message.content, calls_of(choice), choice.finish_reason


async def choices(served, messages=ASK, **fields):
    """The choices of a whole response. It checks that the official client adds up a stream to the same ones."""
    options = {"model": "tiny", "messages": messages, "extra_body": {"seed": 0, "max_tokens": 300} | fields}
    whole = await served.client.chat.completions.create(**options)
    async with served.client.chat.completions.stream(**options) as stream:
        await stream.until_done()
    assert [summary(choice) for choice in stream.current_completion_snapshot.choices] == [
        summary(choice) for choice in whole.choices
    ]
    return whole.choices


async def chat(served, messages=ASK, **fields):
    (choice,) = await choices(served, messages, **fields)
    return choice


async def prompt(served, messages, **fields):
    fields |= {"max_tokens": 1, "return_token_ids": True}
    response = await served.client.chat.completions.create(model="tiny", messages=messages, extra_body=fields)
    return served.llm.get_tokenizer().decode(response.prompt_token_ids)


def check_calls(choice):
    assert calls_of(choice)
    for name, arguments in calls_of(choice):
        jsonschema.validate(json.loads(arguments), {"weather": CITY, "time": {"const": {}}}[name])


def favouring(served, **biases):
    tokenizer = served.llm.get_tokenizer()
    return {tokenizer.encode(text)[0]: bias for text, bias in biases.items()}


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture
async def speaker(name, tmp_path):
    async with serving(FAMILIES[name].write(tmp_path)) as served:
        yield served


async def test_auto_finds_parallel_calls_and_takes_their_results(speaker, name):
    saying = FAMILIES[name].saying(TWO_CALLS[name])
    choice = await chat(speaker, tools=TOOLS, **saying)
    assert summary(choice) == (None, None, [("weather", ZURICH), ("time", "{}")], "tool_calls")
    ids = [call.id for call in choice.message.tool_calls]
    assert len(set(ids)) == 2
    assert all(re.fullmatch("[A-Za-z0-9]{9}" if "mistral" in name else r"call_\w{24}", one) for one in ids)

    results = [{"role": "tool", "tool_call_id": one, "content": "Sunny"} for one in ids]
    messages = [*ASK, choice.message.model_dump(), *results]
    text = await prompt(speaker, messages, tools=TOOLS)
    assert (text.count(ZURICH), text.count("Sunny"), text.count(json.dumps(TOOLS, ensure_ascii=False))) == (1, 2, 1)
    reply = await chat(speaker, messages, tools=TOOLS, **FAMILIES[name].saying("It is sunny. "))
    assert summary(reply) == (None, "It is sunny. ", [], "stop")
    assert await prompt(speaker, [*ASK, reply.message.model_dump() | {"tool_calls": []}]) == await prompt(
        speaker, [*ASK, {"role": "assistant", "content": "It is sunny. "}]
    )

    assert calls_of(await chat(speaker, tools=TOOLS, parallel_tool_calls=False, **saying)) == [("weather", ZURICH)]
    for cut, reason in (({"stop": "rich"}, "stop"), ({"max_tokens": 1}, "length")):
        choice = await chat(speaker, tools=TOOLS, **saying, **cut)
        assert choice.finish_reason == reason
        assert calls_of(choice) == ([("weather", '{"city": "Zü')] if reason == "stop" else [])


async def test_forced_calls_are_in_the_models_own_format(speaker, name):
    required = await choices(speaker, tools=TOOLS, tool_choice="required", n=3, max_tokens=1000, temperature=2)
    for choice in required:
        check_calls(choice)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    only_time = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIME]}}
    fields = {"tools": TOOLS, "logit_bias": {END: -100}, "parallel_tool_calls": False, "logprobs": True}
    choice = await chat(speaker, tool_choice=only_time, **fields)
    written = re.sub(r"\s", "", "".join(entry.token for entry in choice.logprobs.content))
    assert written.removeprefix("<|python_tag|>").removesuffix("<|im_end|>") == {
        "llama": '{"name":"time","parameters":{}}',
        "mistral": '[TOOL_CALLS][{"name":"time","arguments":{}}]',
        "mistral-args": "[TOOL_CALLS]time[ARGS]{}",
    }.get(name, '<tool_call>{"name":"time","arguments":{}}</tool_call>')

    choice = await chat(speaker, tools=TOOLS, tool_choice=NAMED)
    check_calls(choice)
    assert ([one for one, _ in calls_of(choice)], choice.finish_reason) == (["weather"], "stop")


async def test_strict_tools_and_a_response_format_leave_the_choice_to_the_model(speaker, name):
    family = FAMILIES[name]
    one_call = {"parallel_tool_calls": False}
    to_call = favouring(speaker, **{family.tokens[0] if family.tokens else "<": 100})
    if family.tokens:
        check_calls(await chat(speaker, tools=STRICT, logit_bias=to_call, **one_call))
    reply = await chat(speaker, tools=STRICT, logit_bias=favouring(speaker, a=100) | {END: 50}, max_tokens=3)
    assert summary(reply) == (None, "aaa", [], "length")

    check_calls(await chat(speaker, tools=STRICT, response_format=AS_CITY, logit_bias=to_call, **one_call))
    # This schema starts as a bare call does.
    person = {"properties": {"name": {"const": "Ann"}}, "required": ["name"], "additionalProperties": False}
    as_person = {"type": "json_schema", "json_schema": {"name": "person", "schema": person | {"type": "object"}}}
    to_reply = favouring(speaker, **{"{": 100, "A": 100, '"': 50})
    reply = await chat(speaker, tools=TOOLS, response_format=as_person, logit_bias=to_reply)
    assert (json.loads(reply.message.content), calls_of(reply)) == ({"name": "Ann"}, [])


async def test_none_shows_the_tools_and_calls_nothing(tmp_path):
    family = FAMILIES["hermes"]
    async with serving(family.write(tmp_path)) as served:
        assert await prompt(served, ASK, tools=TOOLS, tool_choice="none") == await prompt(served, ASK, tools=TOOLS)
        choice = await chat(served, tools=TOOLS, tool_choice="none", **family.saying(HERMES_TEXT))
        assert summary(choice) == (None, HERMES_TEXT, [], "stop")
        opener = family.token("<tool_call>")
        fields = {"allowed_token_ids": [opener, END], "n": 16, "max_tokens": 1, "temperature": 2}
        assert {one.message.content for one in await choices(served, tools=TOOLS, **fields)} == {"", "<tool_call>"}
        assert {one.message.content for one in await choices(served, tools=TOOLS, tool_choice="none", **fields)} == {""}


async def test_mistral_takes_foreign_ids_and_skips_other_special_tokens(tmp_path):
    family = FAMILIES["mistral"]._replace(tokens=("[TOOL_CALLS]", "[INST]"))
    call = {"id": "call_from_elsewhere", "type": "function", "function": {"name": "time", "arguments": ""}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": "Noon"}]}
    async with serving(family.write(tmp_path)) as served:
        text = await prompt(served, [*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result])
        assert re.search(r'"arguments": {}, "id": "(\w{9})".*\1=Noon', text)
        choice = await chat(served, tools=TOOLS, **family.saying(f"a[INST]b[TOOL_CALLS][{SECOND}]"))
        assert summary(choice) == (None, "ab", [("time", "{}")], "tool_calls")


@pytest.mark.parametrize("kind", ["added", "special"])
async def test_a_thought_is_reasoning_and_may_precede_any_constraint(kind, tmp_path):
    family = THINKERS[kind]
    async with serving(family.write(tmp_path)) as served:
        # The penalty wears the first two down until the thought ends.
        biases = favouring(served, **{"<think>": 100, "x": 90, "</think>": 80})
        thinks = {"logit_bias": biases, "frequency_penalty": 2}
        for options in ({}, {"open": True}):
            fields = thinks | {"chat_template_kwargs": options}
            choice = await chat(served, response_format=AS_CITY, **fields)
            assert re.fullmatch("(<think>|x)*x(<think>)*", choice.message.reasoning)
            jsonschema.validate(json.loads(choice.message.content), CITY)
            choice = await chat(served, tools=TOOLS, tool_choice=NAMED, **fields)
            assert re.fullmatch("(<think>|x)*x(<think>)*", choice.message.reasoning)
            check_calls(choice)
        yes = {"structured_outputs": {"choice": ["yes"]}}
        assert summary(await chat(served, include_reasoning=False, **yes, **thinks)) == (None, "yes", [], "stop")
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        assert summary(await chat(served, **off, **yes, **thinks)) == (None, "yes", [], "stop")
        cut = {"logit_bias": favouring(served, x=100), "max_tokens": 2, "chat_template_kwargs": {"open": True}}
        assert summary(await chat(served, **cut)) == ("xx", "", [], "length")

        begun = [*ASK, {"role": "assistant", "content": "<think>Let me see, and take my time"}]
        choice = await chat(served, begun, continue_final_message=True, **yes, **thinks)
        assert ("x" in choice.message.reasoning, choice.message.content) == (True, "yes")
        mentioned = [{"role": "user", "content": "<think>"}]
        choice = await chat(served, mentioned, logit_bias=favouring(served, a=100), max_tokens=1)
        assert summary(choice) == (None, "a", [], "length")
        assert "(So)" in await prompt(served, [*ASK, {"role": "assistant", "content": "Yes", "reasoning": "So"}])


async def test_mistral_thinks_in_markers_of_its_own(tmp_path):
    family = FAMILIES["mistral-args"]
    family = family._replace(tokens=(*family.tokens, "[THINK]", "[/THINK]"))
    async with serving(family.write(tmp_path)) as served:
        # The penalty wears the x down until the thought ends.
        biases = favouring(served, **{"[THINK]": 100, "x": 90, "[/THINK]": 80})
        choice = await chat(served, tools=TOOLS, tool_choice=NAMED, logit_bias=biases, frequency_penalty=2)
        assert (set(choice.message.reasoning), choice.message.content) == ({"x"}, None)
        check_calls(choice)


async def test_ordinary_tools_are_known_to_be_cheap_and_others_are_not(tmp_path, monkeypatch):
    verdicts, judge = [], guides.is_known_cheap
    monkeypatch.setattr(guides, "is_known_cheap", lambda asked: verdicts.append(judge(asked)) or verdicts[-1])
    async with serving(THINKERS["added"].write(tmp_path)) as served:
        await chat(served, tools=STRICT, response_format=AS_CITY, max_tokens=1)
        assert set(verdicts) == {True}
        verdicts.clear()
        await chat(served, tool_choice="required", max_tokens=1, **offering(parameters={"minProperties": 1}))
        await chat(served, structured_outputs={"regex": "(a)"}, max_tokens=1)
        assert set(verdicts) == {False}


async def test_the_real_model_makes_a_round_trip_with_no_format_of_its_own(real_model):
    async with serving(real_model) as served:
        choice = await chat(served, tools=TOOLS, tool_choice=NAMED, temperature=0)
        assert [(name, json.loads(arguments)) for name, arguments in calls_of(choice)] == [
            ("weather", {"city": "Paris"})
        ]

        def with_sync_client():
            with openai.OpenAI(base_url=served.client.base_url, api_key="key", max_retries=0) as client:
                options = {"model": "tiny", "tools": STRICT[:1], "temperature": 0, "parallel_tool_calls": False}
                with client.chat.completions.stream(messages=ASK, tool_choice="required", **options) as stream:
                    pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
                    (asked,) = stream.get_final_completion().choices
                (call,) = asked.message.tool_calls
                assert (call.function.parsed_arguments, asked.finish_reason) == ({"city": "Paris"}, "tool_calls")
                assert "".join(piece.arguments_delta for piece in pieces) == call.function.arguments
                messages = [*ASK, asked.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 C"}]
                extra = {"return_token_ids": True, "max_tokens": 8}
                return client.chat.completions.create(
                    messages=messages, tool_choice="none", **options, extra_body=extra
                )

        reply = await asyncio.to_thread(with_sync_client)
        text = served.llm.get_tokenizer().decode(reply.prompt_token_ids)
        assert '[{"name": "weather", "arguments": {"city": "Paris"}}]' in text
        assert "Sunny, 21 C" in text
        assert reply.choices[0].message.content
        assert json.dumps(CITY, ensure_ascii=False) in text


async def test_auto_works_on_a_template_that_ignores_tools(tiny_model):
    async with serving(tiny_model) as served:
        text = await prompt(served, ASK, tools=TOOLS)
        assert json.dumps(WEATHER["function"], ensure_ascii=False) in text
        assert '[{"name": ' in text
        assert '[{"name": ' not in await prompt(served, ASK, tools=TOOLS, tool_choice="none")
        choice = await chat(served, tools=TOOLS, **Family("").saying(f"[{FIRST}, {SECOND}]"))
        assert summary(choice) == (None, None, [("weather", ZURICH), ("time", "{}")], "tool_calls")
        assert summary(await chat(served, tools=TOOLS, **Family("").saying("[1] Hi"))) == (None, "[1] Hi", [], "stop")

        to_call = favouring(served, **{"[": 100})
        check_calls(await chat(served, tools=STRICT, logit_bias=to_call, parallel_tool_calls=False))
        reply = await chat(served, tools=STRICT, logit_bias=favouring(served, a=100), max_tokens=3)
        assert summary(reply) == (None, "aaa", [], "length")


async def test_a_format_that_is_not_known_needs_a_name(tmp_path):
    family = Family(template(each("<tool_call><function={{ c.function.name }}>{{ c.function.arguments }}")))
    async with serving(family.write(tmp_path)) as served:
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
            await chat(served, tools=TOOLS)
        for flag, known in (("tool_call_parser", "hermes, llama3_json"), ("reasoning_parser", "deepseek_r1")):
            with pytest.raises(ValueError, match=known):
                create_app(served.llm, **{flag: "other"})
    async with serving(tmp_path, {"tool_call_parser": "hermes"}) as served:
        assert len(calls_of(await chat(served, tools=TOOLS, **family.saying(HERMES_TEXT)))) == 2


def offering(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def after(**message):
    return {"messages": [*ASK, {"role": "assistant"} | message]}


def after_call(arguments):
    return after(tool_calls=[{"id": "a", "function": {"name": "f", "arguments": arguments}}])


async def test_bad_requests_name_their_field(tmp_path):
    refused = {
        "tools": [
            {"tools": [{}]},
            {"tools": [WEATHER | {"type": "custom"}]},
            {"tools": [TIME, TIME]},
            {"tools": [{"function": {"name": f"f{index}"}} for index in range(MAX_TOOLS + 1)]},
            offering(name='a"b'),
            offering(name=1),
            offering(strict="yes"),
            offering(parameters=[1]),
            offering(parameters={"type": "string"}, strict=True),
            offering(parameters=json.loads('{"a":' * 100 + "1" + "}" * 100)),
            offering(parameters={"properties": {"a": {"$ref": "#/nowhere"}}}) | {"tool_choice": "required"},
        ],
        "tool_choice": [
            {"tool_choice": "required"},
            {"tools": TOOLS, "tool_choice": "any"},
            {"tools": [TIME], "tool_choice": NAMED},
            {"tools": TOOLS, "tool_choice": {"function": None}},
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [1]}}},
        ],
        "structured_outputs": [
            {"tools": TOOLS, "tool_choice": "required", "structured_outputs": {"regex": "a"}},
            {"tools": STRICT, "structured_outputs": {"regex": "a"}},
        ],
        "messages": [
            after(tool_calls="f"),
            after(tool_calls=[1]),
            after(tool_call_id=1),
            after(reasoning=[]),
            after_call(1),
        ],
    }
    async with serving(FAMILIES["mistral"].write(tmp_path)) as served:
        for parameter, bodies in refused.items():
            for body in bodies:
                response = await served.http.post(
                    "/v1/chat/completions", json={"messages": ASK, "max_tokens": 1} | body
                )
                assert (response.status_code, response.json()["error"]["param"]) == (400, parameter), response.text
