"""Every template that the `trl` package ships. `python -m tests.chat.test_real_templates` lists what each drops."""

import json
import re
from contextlib import suppress

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from asyncllm.chat.prompt import render_prompt
from asyncllm.types.errors import VLLMValidationError
from tests.chat.templates import SPECIAL, calls, format_of, markers, real_templates, result, said, tool
from tests.chat.test_real_calls import check_calls

ASK, AGAIN = said("user"), said("user", 2)
PLAIN_CHATS = [[ASK], [said("system"), ASK], [ASK, said("assistant"), AGAIN]]
IN_PARTS = [{"type": "text", "text": f"zzpart{number}"} for number in range(1, 5)]
THOUGHT = {"type": "thinking", "thinking": "So"}
LEGACY_CALL = {"role": "assistant", "function_call": {"name": "zzcall1", "arguments": '{"zzkey1": "zzvalue1"}'}}
CUT_OFF = {"role": "assistant", "tool_calls": [{"id": "id_1", "function": {"name": "f", "arguments": '{"a": "zzcut1'}}]}

# None of these may be refused.
CHATS = {
    "system": {"messages": [said("system"), ASK]},
    "developer": {"messages": [said("developer"), ASK]},
    "later instructions": {"messages": [said("system"), said("developer"), ASK, said("assistant"), said("system", 2)]},
    "two in a row": {"messages": [ASK, AGAIN, said("assistant"), said("assistant", 2), said("user", 3)]},
    "parts": {"messages": [said("system", content=IN_PARTS[:2]), ASK, said("assistant", content=IN_PARTS[2:]), AGAIN]},
    "names": {"messages": [said("user", name="zzname1"), said("user", 2, name="zzname2")]},
    "refusal": {"messages": [ASK, {"role": "assistant", "refusal": "zzrefusal1"}, AGAIN]},
    "tools": {"messages": [ASK], "tools": [tool(1), tool(2)]},
    "call": {"messages": [ASK, calls(1), result(1)]},
    "text beside calls": {"messages": [ASK, calls(1, content="zzbeside1"), result(1), said("assistant"), AGAIN]},
    "two calls": {"messages": [ASK, calls(1, 2), result(1), result(2)]},
    "legacy call": {"messages": [ASK, LEGACY_CALL, {"role": "function", "name": "f", "content": "zzresult1"}]},
    "cut-off call": {"messages": [ASK, CUT_OFF, result(1)]},
    "after a cut-off call": {
        "messages": [ASK, calls(2), result(2), CUT_OFF, result(1), said("assistant"), AGAIN],
        "tools": [tool(1)],
    },
    "thinking part": {"messages": [ASK, said("assistant", content=[THOUGHT, IN_PARTS[0]]), AGAIN]},
    "low effort": {"messages": [ASK], "reasoning_effort": "low"},
    "call first": {"messages": [calls(1), result(1)]},
    "result alone": {"messages": [ASK, result(1), AGAIN]},
    "agent": {
        "messages": [
            *(said("developer"), ASK, calls(1, 2, content="zzbeside1"), result(2), result(1), calls(3), result(3)),
            *(said("developer", 2), said("assistant", reasoning="So"), AGAIN),
        ],
        "tools": [tool(1)],
    },
}
# These may be refused, with an error that names their field.
OPTIONAL = {
    "documents": {"messages": [ASK], "documents": [{"title": "zztitle1", "text": "zzdocument1"}]},
    "messages": {"messages": [ASK, said("critic"), AGAIN]},
}


def ours(chat_format, messages, **options):
    return render_prompt(chat_format, messages, **{"add_generation_prompt": True} | options)


def theirs(template, messages, **options):
    """None if the template raises. Content is given as a list of parts to a template that needs that."""
    wanted, prompts = markers(messages), []
    for shape in (lambda text: text, lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text):
        shaped = [message | {"content": shape(message.get("content") or "")} for message in messages]
        with suppress(Exception):
            (prompt,), _ = render_jinja_template([shaped], chat_template=template, **SPECIAL, **options)
            if all(marker in prompt for marker in wanted):
                return prompt
            prompts.append(prompt)
    return max(prompts, key=lambda prompt: len(markers(prompt)), default=None)


def lost(chat, prompt):
    return [marker for marker in markers(chat) if marker not in prompt]


@pytest.fixture(scope="module")
def templates():
    found = real_templates()
    assert len(found) > 200
    return found


def test_no_part_is_lost_calls_are_read_back_and_plain_chats_are_those_of_transformers(templates):
    """One test, as compiling the templates takes longer than all that they render."""
    faults, compared, read_back = [], 0, 0
    for name, template in templates.items():
        chat_format = format_of(template)
        read_back += check_calls(name, chat_format)
        faults += [(name, *fault) for fault in (*_losses(chat_format), *_open_thoughts(chat_format))]
        for messages, prompts in [*((one, True) for one in PLAIN_CHATS), ([ASK, said("assistant")], False)]:
            expected = theirs(template, messages, add_generation_prompt=prompts)
            if expected is not None and not lost(messages, expected):
                compared += 1
                if _undated(ours(chat_format, messages, add_generation_prompt=prompts)) != _undated(expected):
                    faults.append((name, "differs", messages))
    assert faults == []
    assert read_back == 130
    assert compared > 3.9 * len(templates)  # a few refuse a system message


def _losses(chat_format):
    for case, chat in (CHATS | OPTIONAL).items():
        try:
            if missing := lost(chat, ours(chat_format, **chat)):
                yield case, missing
        except VLLMValidationError as error:
            if case not in OPTIONAL or error.parameter != case:
                yield case, str(error)


def _open_thoughts(chat_format):
    if chat_format.thoughts:
        prompt = ours(chat_format, [ASK], reasoning_effort="none").partition(ASK["content"])[2]
        if prompt.rfind(chat_format.thoughts.opener) > prompt.rfind(chat_format.thoughts.closer):
            yield "thinks", prompt


def _undated(prompt):
    """Removes the date, which may change between two renderings."""
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}", "DATE", prompt)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "gemma4", "glm4_7", "gptoss", "llama3_1"])
def test_a_template_that_knows_calls_gets_them_as_they_are(templates, name):
    chat = {"messages": [said("system"), ASK, calls(1), result(1)], "tools": [tool(1)]}
    expected = theirs(templates[name], **_with_objects(chat), add_generation_prompt=True)
    assert _undated(ours(format_of(templates[name]), **chat)) == _undated(expected)


@pytest.mark.parametrize(
    ("name", "knows"), [("qwen2_5", False), ("phi3", False), ("smollm2", False), ("idefics3", False), ("gptoss", True)]
)
def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role(templates, name, knows):
    messages = [said("developer" if knows else "system"), ASK]
    prompt = ours(format_of(templates[name]), [messages[0] | {"role": "developer"}, ASK])
    assert _undated(prompt) == _undated(theirs(templates[name], messages, add_generation_prompt=True))


@pytest.mark.parametrize(
    ("name", "call"),
    [("deepseekv3", '```json\n{"zzkey1": "zzvalue1"}'), ("muse_glimmer", 'name="zzkey1">zzvalue1')],
)
def test_calls_keep_the_templates_own_format_if_any_fallback_allows(templates, name, call):
    assert call in ours(format_of(templates[name]), **CHATS["agent"])


def test_each_result_follows_its_call_where_a_template_takes_one_a_message(templates):
    prompt = ours(format_of(templates["gptoss"]), [ASK, calls(1, 2), result(2), result(1)])
    assert re.findall(r'functions\.(\w+) to=assistant[^"]*"(\w+)', prompt) == [
        ("zzcall1", "zzresult1"),
        ("zzcall2", "zzresult2"),
    ]


def test_a_greeting_stays_the_assistants_where_tools_go_in_the_first_turn(templates):
    prompt = ours(format_of(templates["llama3_1"]), [said("system"), said("assistant"), ASK], tools=[tool(1)])
    assert "assistant<|end_header_id|>\n\nzzassistant1" in prompt


def _with_objects(chat):
    """Gives a call's arguments the form that `transformers` wants."""

    def parsed(call):
        with suppress(ValueError):
            return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        return call

    listed = ((one, one.get("tool_calls")) for one in chat["messages"])
    return chat | {"messages": [one | {"tool_calls": [*map(parsed, some)]} if some else one for one, some in listed]}


if __name__ == "__main__":
    outcomes = {}
    for name, template in real_templates().items():
        for case, chat in (CHATS | OPTIONAL).items():
            prompt = theirs(template, **_with_objects(chat), add_generation_prompt=True)
            dropped = sorted({marker[2:-1] for marker in lost(chat, prompt or "")})
            if outcome := "raises" if prompt is None else dropped and f"drops {', '.join(dropped)}":
                outcomes.setdefault((case, outcome), []).append(name)
    for (case, outcome), names in sorted(outcomes.items()):
        print(f"{case}: {len(names)} {outcome}: {' '.join(names)}")
