"""Reading the formats whose calls are not one JSON object, and what holds for every format."""

import random
from itertools import pairwise

import pytest

from asyncllm.chat.events import ArgumentsDelta
from asyncllm.chat.tools import formats
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.formats import DEEPSEEK_V32, GEMMA4, GLM, HARMONY, HARMONY_THINK, LFM2, PYTHONIC, QWEN_XML
from asyncllm.chat.tools.parser import AnswerFormat, AnswerParser
from asyncllm.chat.tools.parser_names import check_parsers
from asyncllm.chat.tools.writer import write_calls
from tests.chat.templates import format_of
from tests.chat.tools.models import each, template
from tests.chat.tools.samples import CALLS, NAME, TOOLS, exactly, parse, read

every_format = pytest.mark.parametrize("calls", formats.ALL_CALLS, ids=lambda calls: calls.name)
CHANNELS = AnswerFormat(HARMONY, TOOLS, thoughts=HARMONY_THINK)
NEXT = "<|end|><|start|>assistant"


def expecting(calls, schema=None):
    tools = TOOLS if schema is None else {"f": Tool(schema, strict=False)}
    return CHANNELS if calls is HARMONY else AnswerFormat(calls, tools)


@every_format
def test_written_calls_are_read_back(calls):
    assert exactly(read(write_calls(calls, CALLS), expecting(calls))) == exactly(("", "", CALLS))


@every_format
def test_markers_in_an_inner_string_are_text(calls):
    markers = "".join(calls.markers + calls.parts)
    called = [(NAME, {"nested": {"a b": [markers]}})]
    assert read(write_calls(calls, called), expecting(calls)) == ("", "", called)


@every_format
def test_a_call_that_is_cut_off_is_not_whole_and_leaves_no_text(calls):
    text = write_calls(calls, [(NAME, {"count": 12, "zip": "zz"})])
    for end in range(text.index("count"), text.index("zz") + 3):
        _, content, found, are_whole = parse([text[:end]], expecting(calls))
        assert (content, [name for name, _ in found], are_whole) == ("", [NAME], False), text[:end]


@every_format
def test_a_long_string_is_streamed(calls):
    text = write_calls(calls, [(NAME, {"text": "abc def"})]).partition(" def")[0]
    parser = AnswerParser(expecting(calls))
    assert parser.feed(text)[-1] == ArgumentsDelta(0, '{"text": "abc')


@every_format
def test_a_tool_that_is_not_offered_stays_content(calls):
    text = write_calls(calls, [("other", {"a": 1})])
    assert read(text, expecting(calls)) == ("", text, [])


@every_format
def test_any_split_of_damaged_text_gives_the_same_and_loses_nothing(calls):
    rng, expected = random.Random(0), expecting(calls)
    debris = [*"{}[]()\"',:=\\< \n", *calls.markers, *calls.parts, calls.opener, "§"]
    good = write_calls(calls, [(NAME, {"text": "a'\"\n", "count": 1, "nested": {"k": ["v"]}, "note": None}), CALLS[1]])
    for _ in range(60):
        text = rng.choice(["", "", "So. "]) + good
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", "§", rng.choice(debris)]) + text[at + rng.choice([0, 0, 1, 5, 999]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(80))), len(text)]
        reasoning, content, found, _ = whole = parse([text], expected)
        assert parse([text[a:b] for a, b in pairwise(cuts)], expected) == whole, text
        if calls is not HARMONY:  # any word in a header is markup
            assert (reasoning + content + "".join(given for _, given in found)).count("§") == text.count("§"), text


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 1 ", " 1 "),
        ({"type": "integer"}, " 1 ", 1),
        ({"type": "integer"}, "one", "one"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (None, .5,)}", {"a": [None, 0.5]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"$ref": "#/$defs/loop"}, "[1]", [1]),
        ({}, '"a"', '"a"'),
        ({}, "NaN", "NaN"),
        ({}, "(555)", "(555)"),
        ({}, "+33.612", "+33.612"),
        ({"type": ["string", "number"]}, "01.10", "01.10"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": {}, "anyOf": 1, "enum": 2, "$ref": 3}, "1", 1),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, text, value):
    root = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    for calls in (QWEN_XML, GLM):
        found = read(write_calls(calls, [("f", {"a": text})]), expecting(calls, root))
        assert exactly(found) == exactly(("", "", [("f", {"a": value})]))


@pytest.mark.parametrize(
    ("calls", "text", "value"),
    [
        (QWEN_XML, "<tool_call><function=f><parameter=a>x</parameter></tool_call>", "x"),
        (GLM, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>\nx\n</arg_value>\n</tool_call>", "\nx\n"),
        (DEEPSEEK_V32, write_calls(DEEPSEEK_V32, [("f", {"a": "1"})]), "1"),
        (GEMMA4, '<|tool_call>call:f{ <|"|>a<|"|>: "x\\n" }<tool_call|>', "x\n"),
        (PYTHONIC, r"""[f(a = '\x41\u00e9\ud83d\ude00\U0001f600 C:\dir\user', )]""", "Aé😀😀 C:\\dir\\user"),
        (PYTHONIC, '[f(a="""x "y"\nz""")]', 'x "y"\nz'),
        (PYTHONIC, "[f(a='the dogs' bowl')]", "the dogs' bowl"),
    ],
)
def test_other_spellings_are_read(calls, text, value):
    assert read(text, expecting(calls, {})) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize("given", ["1", "a=b", "a=1 + 2", "a=(1)", "a=" + "[" * 2000], ids=lambda given: given[:8])
def test_python_that_is_no_literal_makes_a_broken_call(given):
    _, content, ((_, arguments),), are_whole = parse([f"{LFM2.opener}[f({given})]{LFM2.closer}"], expecting(LFM2, {}))
    assert (content, are_whole, arguments[-3:]) == ("", False, f"{given[-1]})]")


def test_a_key_keeps_what_only_python_counts_as_white_space():
    """A grammar allows this as another key than "a", with another schema."""
    assert read("[f(\x1fa =1)]", expecting(PYTHONIC, {})) == ("", "", [("f", {"\x1fa": 1})])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "called"),
    [
        (f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>final<|message|>Yes.<|return|>", "So.", "Yes.", 0),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}", 0),
        (" to=functions.now<|channel|>commentary json<|message|>{}", "", "", 1),
        (
            f"<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>analysis to=functions.now<|message|>{{}}",
            "",
            "Wait.",
            1,
        ),
        (f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>commentary to=functions.n", "So.", "", 0),
        ("<|channel|>analysis to=python<|message|>1", "", "<|channel|>analysis to=python<|message|>1", 0),
        ("<|channel|>final Yes.", "", "Yes.", 0),
        ("<|channel|>final <b>Yes</b>", "", "<b>Yes</b>", 0),
        (f"<|channel|>analysis So.{NEXT}<|channel|>final<|message|>Yes.", "So.", "Yes.", 0),
        (" Yes.", "", " Yes.", 0),
    ],
)
def test_a_header_says_what_its_message_is(text, reasoning, content, called):
    assert read(text, CHANNELS) == (reasoning, content, [("now", {})] * called)


def test_gemmas_thought_has_no_label():
    expected = AnswerFormat(thoughts=formats.GEMMA4_THINK)
    assert read("<|channel>thought\nSo.\n<channel|>Yes.", expected) == ("So.\n", "Yes.", [])


@pytest.mark.parametrize("calls", [one for one in formats.ALL_CALLS if one is not HARMONY], ids=lambda one: one.name)
def test_a_format_is_detected_from_a_call(calls):
    call = write_calls(calls, [("probed_tool", {"a": "probed_text"})])
    found = format_of(template(each(f"{{% raw %}}{call}{{% endraw %}}"))).tools.calls
    assert write_calls(found, CALLS) == write_calls(calls, CALLS)


@pytest.mark.parametrize(
    ("tokens", "calls"),
    [
        (["<tool_call>", "</tool_call>"], formats.HERMES),
        (["<tool_call>", "</tool_call>", "<arg_key>", "<arg_value>"], GLM),
        (["[TOOL_CALLS]"], formats.MISTRAL),
        (["[TOOL_CALLS]", "[ARGS]"], formats.MISTRAL_ARGS),
        ([LFM2.opener], LFM2),
        ([], None),
    ],
)
def test_without_a_call_the_vocabulary_decides(tokens, calls):
    chat_format = format_of(template(""))
    chat_format.tokenizer._backend.add_special_tokens(tokens)
    assert chat_format.tools.calls == calls


def test_harmony_is_named_for_calls_and_thoughts_together():
    tokenizer = format_of(template("")).tokenizer
    for names in (("openai", None), (None, "openai_gptoss")):
        chat_format = ChatFormat(tokenizer, *names)
        assert (chat_format.tools.calls, chat_format.thoughts) == (HARMONY, HARMONY_THINK)
    with pytest.raises(ValueError, match="openai_gptoss"):
        check_parsers("openai", "qwen3")
