import copy
import json
from dataclasses import dataclass
from itertools import accumulate

import pytest
from openai.types.chat import ChatCompletionMessage

from asyncllm.chat.prompt import render_prompt
from asyncllm.types.errors import VLLMValidationError
from tests.chat.templates import calls, format_of, result, said, tool

ASK = said("user")


def looping(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


TURN = "<{{ m.role }}>{{ m.content }}"
ANY_ROLE = looping(TURN)
THREE_ROLES = looping("{% if m.role in ('system', 'user', 'assistant') %}" + TURN + "{% endif %}")
ALTERNATING = looping("{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}" + TURN)
SYSTEM_FIRST = looping("{{ raise_exception('too late') if m.role == 'system' and not loop.first }}" + TURN)
WITH_DEVELOPER = looping("{{ '<rules>' if m.role == 'developer' else '<other>' }}{{ m.content }}")
WITH_NAMES = looping("<{{ m.name }}>{{ m.content }}")
AS_JSON = "{{ messages | tojson }}"
CALL = '<tool_call>[{"name": "zzcall1", "arguments": {"zzkey1": "zzvalue1"}}]</tool_call>'


def render(template, messages, **options):
    return render_prompt(format_of(template), messages, **options)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (ANY_ROLE, [said("developer"), ASK], "<system>zzdeveloper1<user>zzuser1"),
        (THREE_ROLES, [said("developer"), ASK], "<system>zzdeveloper1<user>zzuser1"),
        (WITH_DEVELOPER, [said("developer"), ASK], "<rules>zzdeveloper1<other>zzuser1"),
        (ALTERNATING, [said("developer"), ASK], "<user>zzdeveloper1\n\nzzuser1"),
        (SYSTEM_FIRST, [said("system"), said("developer"), ASK], "<system>zzsystem1\n\nzzdeveloper1<user>zzuser1"),
        (SYSTEM_FIRST, [said("system"), ASK, said("system", 2)], "<system>zzsystem1<user>zzuser1\n\nzzsystem2"),
        (ALTERNATING, [said("assistant"), ASK], "<user><assistant>zzassistant1<user>zzuser1"),
        (ANY_ROLE, [ASK, ASK, said("critic")], "<user>zzuser1<user>zzuser1<critic>zzcritic1"),
        (ANY_ROLE, [ASK, ASK, calls(1), result(1)], f"<user>zzuser1<user>zzuser1<assistant>{CALL}<tool>zzresult1"),
        (
            THREE_ROLES,
            [said("system"), ASK, calls(1), result(1)],
            f"<system>zzsystem1<user>zzuser1<assistant>{CALL}<user>Result of zzcall1:\nzzresult1",
        ),
        (
            ALTERNATING,
            [ASK, calls(1, content="Wait"), result(1), said("user", 2)],
            f"<user>zzuser1<assistant>Wait\n{CALL}<user>Result of zzcall1:\nzzresult1\n\nzzuser2",
        ),
        (THREE_ROLES, [result(1) | {"content": ""}], "<user>Result of the tool:\n"),
        (ANY_ROLE, [ASK | {"name": "Ann"}, said("assistant", name="Bot")], "<user>Ann: zzuser1<assistant>zzassistant1"),
        (ANY_ROLE, [said("assistant", name=name, content="Hi") for name in "AB"], "<assistant>A: Hi<assistant>B: Hi"),
        (WITH_NAMES, [ASK | {"name": "Ann"}], "<Ann>zzuser1"),
        (ANY_ROLE, [said("assistant", content=[{"type": "refusal", "refusal": "No"}])], "<assistant>No"),
    ],
)
def test_a_chat_is_reworded_only_as_far_as_its_template_needs(template, messages, expected):
    before = copy.deepcopy(messages)
    assert render(template, messages) == expected
    assert messages == before


def test_a_final_message_is_continued_after_any_fallback():
    messages = [said("developer"), ASK, said("assistant", content="It is ")]
    prompt = render(ALTERNATING.replace("{% endfor", "<end>{% endfor"), messages, continue_final_message=True)
    assert prompt == "<user>zzdeveloper1\n\nzzuser1<end><assistant>It is "


@pytest.mark.parametrize(
    "showing", ["", "{{ tools[0].function.name if tools }}", "{{ raise_exception('no tools') if tools }}"]
)
def test_tools_that_the_template_would_not_show_whole_are_described(showing):
    prompt = render(showing + ANY_ROLE, [said("system"), ASK], tools=[tool(1)])
    assert prompt.startswith("<system>zzsystem1\n\n")
    assert prompt.count(json.dumps(tool(1)["function"])) == 1


@pytest.mark.parametrize("template", [ANY_ROLE, THREE_ROLES, ALTERNATING], ids=["any", "three", "alternating"])
@pytest.mark.parametrize("last_choice", ["auto", "none"])
def test_each_step_with_described_tools_extends_the_prompt_before_it(template, last_choice):
    opening = [said("system"), said("developer"), ASK, said("user", 2)]
    steps = [opening, [calls(1, 2, content="Wait"), result(1), result(2)], [calls(3), result(3)]]
    first, second, third = (
        render(template, messages, tools=[tool(1)], tool_choice=choice)
        for messages, choice in zip(accumulate(steps), ["auto", "auto", last_choice], strict=True)
    )
    assert second.startswith(first)
    assert third.startswith(second)
    assert "<user>Result of zzcall3:\nzzresult3\n\n" in third
    assert ("can't call" in third) == (last_choice == "none")


def test_tools_and_documents_that_the_template_shows_are_left_to_it():
    options = {"tools": [tool(1)], "documents": [{"text": "A"}]}
    prompt = render("{{ [tools, documents] | tojson }}" + ANY_ROLE, [ASK], **options)
    assert prompt == json.dumps([*options.values()]) + "<user>zzuser1"


@pytest.mark.parametrize(
    ("template", "messages", "options", "parameter", "words"),
    [
        (THREE_ROLES, [ASK, said("critic")], {}, "messages", r"messages\[1\], whose role is 'critic'"),
        (ALTERNATING, [ASK, ASK, said("assistant"), said("critic")], {}, "messages", "alternate"),
        ("{{ messages[0].content }}", [ASK, said("assistant"), ASK], {}, "messages", r"leaves out messages\[1\]"),
        (ANY_ROLE, [ASK], {"documents": [{"text": "A"}]}, "documents", r"documents\[0\]\['text'\]"),
        (ANY_ROLE, [ASK], {"chat_template_kwargs": {"documents": [{"text": "A"}]}}, "documents", "leaves out"),
        ("{{ documents[0].text }}" + ANY_ROLE, [ASK], {"documents": [{"text": "A", "by": "B"}]}, "documents", "by"),
        (ANY_ROLE, [ASK, said("assistant", audio={"id": "a"})], {}, "messages", "audio"),
        (ANY_ROLE, [said("user", content=[{"type": "file", "file": {}}])], {}, "messages", "file"),
        (ANY_ROLE, [said("user", name=1)], {}, "messages", "name"),
        (ANY_ROLE, [ASK], {"tools": [len]}, "tools", "list of dicts"),
        (ANY_ROLE, [ASK], {"tools": [{"name": len}]}, "tools", "JSON"),
    ],
)
def test_what_cannot_reach_the_prompt_is_refused_by_name(template, messages, options, parameter, words):
    with pytest.raises(VLLMValidationError, match=words) as raised:
        render(template, messages, **options)
    assert raised.value.parameter == parameter


def test_objects_and_older_shapes_reach_the_template_in_one_form():
    @dataclass
    class Said:
        role: str
        content: str
        name: str | None = None

    def seen(*messages):
        return json.loads(render(AS_JSON, list(messages)))

    function = {"name": "zzcall1", "arguments": {"zzkey1": "zzvalue1"}}
    asked = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "id_1", "type": "function", "function": function}],
    }
    assert seen(Said("user", "zzuser1"), ChatCompletionMessage(**calls(1))) == [ASK, asked]
    assert seen(asked) == seen(asked | {"tool_calls": [{"id": "id_1"} | function]}) == [asked]

    call, answer = seen({"role": "assistant", "function_call": function}, said("function", name="zzcall1"))
    assert call["tool_calls"][0]["function"] == function
    assert (answer["role"], answer["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])

    names = ("reasoning", "reasoning_content", "thinking")
    for name in names:
        assert seen(said("assistant", **{name: "So"})) == [said("assistant") | dict.fromkeys(names, "So")]


@pytest.mark.parametrize("thought", ["So", [{"type": "text", "text": "So"}]], ids=["as text", "in parts"])
def test_a_thinking_part_is_an_assistants_reasoning_and_anyone_elses_text(thought):
    parts = [{"type": "thinking", "thinking": thought, "closed": True}, {"type": "text", "text": "Yes"}]
    system, assistant = json.loads(render(AS_JSON, [said(role, content=parts) for role in ("system", "assistant")]))
    assert system["content"] == "So\nYes"
    assert (assistant["reasoning_content"], assistant["content"]) == ("So", "Yes")


@pytest.mark.parametrize("arguments", ['{"a": "x', "[1]", "[" * 100_000], ids=["cut off", "a list", "deep"])
def test_arguments_that_are_no_object_stay_as_they_were_written(arguments):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert json.loads(render(AS_JSON, [message]))[0]["tool_calls"][0]["function"]["arguments"] == arguments


def test_arguments_too_deep_to_copy_are_a_bad_request():
    deep = '{"a":' * 700 + "1" + "}" * 700
    with pytest.raises(VLLMValidationError, match="too deep"):
        render(AS_JSON, [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}])


ONLY_HIGH = "{{ raise_exception('high only') if reasoning_effort | default('high') != 'high' }}"


@pytest.mark.parametrize(
    ("ending", "effort", "expected"),
    [
        ("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}", "none", "False False none"),
        ("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}", "low", "True True low"),
        ("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}.", None, "  ."),
        ("{{ '<think>\n' }}", "none", "<think>\n\n</think>\n\n"),
        ("<think>", "none", "<think></think>"),
        ("<think>", "high", "<think>"),
        (ONLY_HIGH + "{{ enable_thinking }}", "none", "False"),
        (ONLY_HIGH + "<think>", "none", "<think></think>"),
        (ONLY_HIGH + "{{ reasoning_effort }}", "low", "high"),
        ("{{ {'low': 1, 'high': 2, 'max': 3}[reasoning_effort] + 0 }}", "medium", "2"),
        ("{{ {'low': 1, 'high': 2, 'max': 3}[reasoning_effort] + 0 }}", "minimal", "1"),
    ],
)
def test_reasoning_effort_uses_whatever_switch_the_template_has(ending, effort, expected):
    prompt = render(ANY_ROLE + ending, [ASK], add_generation_prompt=True, reasoning_effort=effort)
    assert prompt == "<user>zzuser1" + expected


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (ONLY_HIGH, {"reasoning_effort": "none"}),
        (ONLY_HIGH + "<think>", {"reasoning_effort": "some"}),
        ("", {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}),
    ],
)
def test_an_effort_that_cannot_be_had_is_refused(ending, options):
    with pytest.raises(VLLMValidationError) as raised:
        render(ANY_ROLE + ending, [ASK], **options)
    assert raised.value.parameter == "reasoning_effort"


@pytest.mark.parametrize("template", [ANY_ROLE, THREE_ROLES], ids=["as they are", "reworded"])
def test_results_are_shown_in_the_order_of_their_calls(template):
    prompt = render(template, [ASK, calls(1, 2), result(2), result(1)])
    assert prompt.index("zzresult1") < prompt.index("zzresult2")


def test_a_greeting_is_not_taken_for_the_users():
    template = looping("<{{ 'user' if loop.first else m.role }}>{{ m.content }}")
    assert render(template, [said("assistant"), ASK]) == "<user><assistant>zzassistant1<user>zzuser1"
