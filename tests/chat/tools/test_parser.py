import json
import random
import sys
from itertools import pairwise
from unittest.mock import ANY

import pytest

from asyncllm.chat.events import ArgumentsDelta, TextDelta, ToolCallStart
from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.formats import HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, PLAIN, THINK
from asyncllm.chat.tools.parser import AnswerFormat, AnswerParser
from asyncllm.chat.tools.writer import write_calls
from tests.chat.tools import samples

TOOLS = dict.fromkeys(["f", "get.it"], Tool({}, strict=False))
F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "get.it", "arguments": {}}'
BOTH = [("f", '{"a": 1}'), ("get.it", "{}")]
TRICKY = json.dumps(
    {"a": '</tool_call>[TOOL_CALLS]<|python_tag|></think>}"\\', "é😀": [{"b": "\n"}]}, ensure_ascii=False
)


def parse(pieces, form=None, **expected):
    """Reasoning, content, calls and whether they are whole, as a client would add them up."""
    return samples.parse(pieces, AnswerFormat(form, TOOLS, **expected))


def parse_both_ways(text, form=None, **expected):
    whole = parse([text], form, **expected)
    assert parse([*text, ""], form, **expected) == whole
    return whole


CALLS = [
    (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", BOTH),
    (HERMES, f" Look:\n<tool_call>{F}</tool_call>Done. ", " Look:\nDone.", BOTH[:1]),
    (HERMES, f"<tool_call>{F}</tool_call>\n\nDone.", "Done.", BOTH[:1]),
    (HERMES, f"<tool_call>{F}<tool_call>{G}", "", BOTH),
    (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>", "", BOTH[:1]),
    (HERMES, f"<tool_call><tool_call>{F}</tool_call>", "<tool_call>", BOTH[:1]),
    (HERMES, f'<tool_call>{{"name": "f", "arguments": {TRICKY}}}</tool_call>', "", [("f", TRICKY)]),
    (HERMES, f'<tool_call>{{"arguments": {TRICKY}, "name": "\\u0066"}}</tool_call>', "", [("f", TRICKY)]),
    (HERMES, f'<tool_call>{{"name": "f", "arguments": {json.dumps(TRICKY)}}}</tool_call>', "", [("f", TRICKY)]),
    (HERMES, '<tool_call>{"name": "f"}{"name": "f", "arguments": null}</tool_call>', "", [("f", "{}")] * 2),
    (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), "", BOTH),
    (LLAMA, f'<|python_tag|>{{"type": "function", {F[1:]}', "", BOTH[:1]),
    (LLAMA, f"Look: <|python_tag|>{F}", "Look:", BOTH[:1]),
    (LLAMA, f"\n{F}; then wait", "; then wait", BOTH[:1]),
    (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', "", BOTH),
    (MISTRAL, 'Look.[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]get.it[CALL_ID]abcdefghi[ARGS]{}', "Look.", BOTH),
    (MISTRAL_ARGS, f"[TOOL_CALLS]f{TRICKY}", "", [("f", TRICKY)]),
    (PLAIN, f"[{F}, {G}]", "", BOTH),
]


@pytest.mark.parametrize(("form", "text", "content", "calls"), CALLS)
def test_calls_are_found(form, text, content, calls):
    assert parse_both_ways(text, form) == ("", content, calls, True)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (None, f" <tool_call>{F}</tool_call> <think>a</think> "),
        (HERMES, " a < b <tool \n"),
        (HERMES, F),
        (HERMES, "<tool_call>\nI can't.\n</tool_call>"),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "argum'),
        (HERMES, '<tool_call>{"name": "\\x"}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\ud800}"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": "words"}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": 1</tool_call>'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, f"For example {F}"),
        (LLAMA, "<|python_tag|>print(1)"),
        (LLAMA, " [1, 2]"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, "[TOOL_CALLS]f[AR"),
    ],
)
def test_what_is_no_call_stays_content_to_the_character(form, text):
    assert parse_both_ways(text, form) == ("", text, [], True)


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, PLAIN])
def test_written_calls_are_read_back(form):
    text = write_calls(form, [("f", json.loads(TRICKY)), ("get.it", {})])
    assert parse_both_ways(text, form) == ("", "", [("f", TRICKY), BOTH[1]], True)


def test_a_call_that_is_cut_off_keeps_its_arguments_so_far():
    start = '<tool_call>{"name": "f", "arguments": '
    assert parse_both_ways(start + '{"a": "b\\', HERMES) == ("", "", [("f", '{"a": "b\\')], False)
    unclosed = f'{start}{{"a": 1</tool_call><tool_call>{G}'
    assert parse_both_ways(unclosed, HERMES) == ("", "", [("f", '{"a": 1'), BOTH[1]], False)


def test_arguments_and_content_are_released_as_they_come():
    parser = AnswerParser(AnswerFormat(HERMES, TOOLS))
    assert parser.feed("Look <") == [TextDelta("Look")]
    assert parser.feed('tool_call>{"name": "f", "arguments": {"a') == [
        ToolCallStart(0, ANY, "f"),
        ArgumentsDelta(0, '{"a'),
    ]
    assert parser.feed('": "b<') == [ArgumentsDelta(0, '": "b<')]


def test_without_parallel_calls_only_the_first_is_kept():
    text = f'<tool_call>{F}</tool_call><tool_call>{G}</tool_call><tool_call>{{"name": "f"}}</tool_call>'
    assert parse_both_ways(text, HERMES, parallel=False) == ("", "", BOTH[:1], True)


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content"),
    [
        ("<think>\na < b\n</think>\n\nYes </think>", False, "\na < b\n", "Yes </think>"),
        ("\n<think>a</thi", False, "a</thi", ""),
        (" No <think>a</think>", False, "", " No <think>a</think>"),
        ("<thin", False, "", "<thin"),
        (" a</think> b", True, " a", " b"),
        ("<think>a</think>b", True, "a", "b"),
        (f"<tool_call>{F}</tool_call>", True, f"<tool_call>{F}</tool_call>", ""),
    ],
)
def test_thoughts_are_reasoning(text, thinking, reasoning, content):
    for form in (None, HERMES, LLAMA):
        assert parse_both_ways(text, form, thoughts=THINK, thinking=thinking) == (reasoning, content, [], True)


def test_a_bare_call_may_follow_a_thought():
    assert parse_both_ways(f"<think>a</think>\n\n{F}", LLAMA, thoughts=THINK) == ("a", "", BOTH[:1], True)


def test_any_split_of_damaged_text_gives_the_same_and_loses_nothing():
    rng = random.Random(0)
    debris = [*'{}[]",:;\\< \n§', "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]
    with_calls = 0
    for _ in range(3000):
        form, text, *_ = rng.choice(CALLS)
        text = rng.choice(["", "", "<think>a</think>"]) + text
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", "§", rng.choice(debris)]) + text[at + rng.choice([0, 0, 1, 5, 999]) :]
        expected = {"thoughts": THINK, "thinking": rng.random() < 0.1}
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40))), len(text)]
        reasoning, content, calls, _ = whole = parse([text], form, **expected)
        assert parse([text[a:b] for a, b in pairwise(cuts)], form, **expected) == whole, text
        if '"id"' not in text and '"type"' not in text:  # their values are markup
            assert (reasoning + content + "".join(arguments for _, arguments in calls)).count("§") == text.count("§")
        if not calls and "think>" not in text and not expected["thinking"]:
            assert content == text
        with_calls += bool(calls)
    assert 1000 < with_calls < 2900


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", " "), ("", "<tool_call>"), ("", "<"), ('<tool_call>{"', "a"), ('<tool_call>{"arguments": ', "{")],
)
def test_the_work_grows_with_the_length_and_no_faster(start, unit):
    def work(count):
        """Calls made, and characters kept unread."""
        total = 0

        def tally(*_):
            nonlocal total
            total += 1

        parser = AnswerParser(AnswerFormat(HERMES, TOOLS))
        sys.setprofile(tally)
        try:
            for piece in [start, *[unit] * count]:
                parser.feed(piece)
                total += len(parser._scanner._text)
            parser.feed("", last=True)
        finally:
            sys.setprofile(None)
        return total

    assert work(2000) < 2.1 * work(1000)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (LLAMA, '{"name": "f"}'),
        (MISTRAL, '{"a": "[TOOL_CALLS]f{}"}'),
        (MISTRAL_ARGS, '["[TOOL_CALLS]f[ARGS]{}"]'),
    ],
)
def test_a_json_reply_is_no_call_whatever_it_quotes(form, reply):
    assert parse_both_ways(reply, form, json_or_calls=True) == ("", reply, [], True)
    calls = write_calls(form, [("f", {"a": 1}), ("get.it", {})])
    assert parse_both_ways(calls, form, json_or_calls=True) == ("", "", BOTH, True)
