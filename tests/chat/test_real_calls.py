"""The calls and thoughts that real templates write. `python -m tests.chat.test_real_calls` lists their formats."""

import re
from collections import defaultdict

import pytest

from asyncllm.chat.prompt import render_prompt
from asyncllm.chat.tools import formats
from asyncllm.chat.tools.parser import AnswerFormat
from tests.chat.templates import format_of, real_templates
from tests.chat.tools.samples import ARGUMENTS, CALLS, LISTED, NAME, TOOLS, exactly, read

ASK = {"role": "user", "content": "zzask"}
# The first match counts. None is for a template that shows no format that we know.
FORMATS = {
    r"deepseekv3_v[56]": formats.DEEPSEEK_V31,
    r"deepseekv3|deepseek_r1": formats.DEEPSEEK_V3,
    r"deepseekv4_1": formats.DEEPSEEK_V41,
    r"diffusion_gemma|gemma4": formats.GEMMA4,
    r"glm4moe|laguna(_v2)?(_training)?$": formats.GLM_LINES,
    r"glm|laguna": formats.GLM,
    r"gptoss": formats.HARMONY,
    r"lfm2_(2_5|v2)": formats.LFM2,
    r"llama3_[12](_training)?$": formats.LLAMA,
    r"mistral_(large|medium)": formats.MISTRAL_ARGS,
    r"nemotron|qwen3_([568]|coder)": formats.QWEN_XML,
    r"olmo3": formats.OLMO3,
    r"qwen3|qwen2_5(?!_vl)": formats.HERMES,
    r"": None,
}
# These put a string between quotes without escapes, so what they write for a backslash or a quote is ambiguous.
WITHOUT_ESCAPES = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}
UNAMBIGUOUS = ARGUMENTS | {"text": '\n "Zürich" isn\'t 😀 <think>\n', "quoted": "a", "json_text": "{}"}


@pytest.fixture(scope="module")
def chat_formats():
    return {name: format_of(template) for name, template in real_templates().items()}


def written(chat_format, calls, **more):
    """What the template writes for the assistant, from the question on."""
    listed = [
        {"id": f"abcdefgh{at}", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    messages = [ASK, {"role": "assistant", "tool_calls": listed} | more]
    return render_prompt(chat_format, messages, tools=LISTED).partition(ASK["content"])[2]


def writes_calls(chat_format):
    return "probed_text" in chat_format._render_call()


def check_calls(name, chat_format):
    """Checks the template's format, and that its calls are read back. Returns whether it writes any that we know.

    test_real_templates.py runs this on each template, since compiling them all again would take too long.
    """
    calls = chat_format.tools.calls
    assert calls == next(one for pattern, one in FORMATS.items() if re.match(pattern, name)), name
    if not (calls and writes_calls(chat_format)):
        return False
    called = [(NAME, UNAMBIGUOUS), CALLS[1]] if name in WITHOUT_ESCAPES else CALLS
    if calls is formats.LLAMA:  # one call a turn, which must start the answer
        called = called[:1]
    text = written(chat_format, called)
    if calls is formats.LLAMA:
        text = text[text.index("{") :]
    elif calls is formats.HARMONY:
        text = text.partition("<|start|>assistant")[2]
    *_, found = read(text, AnswerFormat(calls, TOOLS, thoughts=chat_format.thoughts))
    assert exactly(found) == exactly(called), name
    return True


@pytest.mark.parametrize(
    "name", ["deepseekv4_1_flash", "gemma4_v5", "glm4_7", "glm4moe", "laguna_v4", "gptoss", "qwen3_6", "lfm2_2_5_v3"]
)
def test_all_that_follows_the_prompt_is_a_thought_and_a_call(chat_formats, name):
    chat_format = chat_formats[name]
    prompt = render_prompt(chat_format, [ASK], tools=LISTED, add_generation_prompt=True).partition(ASK["content"])[2]
    text = written(chat_format, CALLS[:1], reasoning="I <b>see</b>.")
    assert text.startswith(prompt)
    answer = re.sub(r"(<\|im_end\|>|</assistant>|<\|tool_response>|<｜end▁of▁sentence｜>)\s*$", "", text[len(prompt) :])
    thinking = prompt.rstrip().endswith(chat_format.thoughts.opener)
    expected = AnswerFormat(chat_format.tools.calls, TOOLS, True, chat_format.thoughts, thinking)
    reasoning, content, calls = read(answer, expected)
    assert (reasoning.strip(), content, exactly(calls)) == ("I <b>see</b>.", "", exactly(CALLS[:1]))


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
        ("gptoss", "none", "zzask<|end|><|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("glm5_3", "low", "Reasoning Effort: Low"),
        ("mistral_large_4", "low", '"reasoning_effort": "low"'),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("gemma4_v5", "low", "<|think|>"),
    ],
)
def test_the_effort_reaches_a_template_that_knows_it(chat_formats, name, effort, shown):
    assert shown in render_prompt(chat_formats[name], [ASK], add_generation_prompt=True, reasoning_effort=effort)


if __name__ == "__main__":
    groups = defaultdict(list)
    for name, template in real_templates().items():
        chat_format = format_of(template)
        calls = chat_format.tools.calls
        groups[writes_calls(chat_format), calls.name if calls else "no known format"].append(name)
    for (writes, kind), names in sorted(groups.items()):
        print(f"{'Calls' if writes else 'No calls'}, {kind}: {len(names)}: {' '.join(names)}")
