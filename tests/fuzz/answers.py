"""The parser of tool calls and thoughts, given any text in any pieces.

It never raises. Every split gives what the whole gives, and nothing but markup is lost.
"""

import re
import string
from collections import Counter
from itertools import pairwise, product
from random import Random
from unittest.mock import patch

from asyncllm.chat.tools import formats
from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.parser import AnswerFormat, AnswerParser
from asyncllm.chat.tools.writer import write_calls
from tests.chat.collect import collect
from tests.fuzz.target import Target

TOOLS = dict.fromkeys(["f", "get.it"], Tool({}, strict=False))
THOUGHTS = {
    formats.HARMONY: [formats.HARMONY_THINK],
    formats.GEMMA4: [formats.GEMMA4_THINK],
    None: [None, *formats.ALL_THOUGHTS],
}
SETTINGS = [  # the input's first byte picks one
    AnswerFormat(calls, TOOLS, parallel, thoughts, thinking)
    for calls, parallel in product([*formats.ALL_CALLS, None], [True, False])
    for thoughts in (THOUGHTS.get(calls) or (None, formats.THINK))
    for thinking in ([False, True] if thoughts else [False])
]
WORDS = {marker for expected in SETTINGS for marker in expected.markers}
WORDS |= {part for calls in formats.ALL_CALLS for part in (calls.opener, *calls.parts) if part}
WORDS |= {
    '"name": "f"',
    '"arguments": ',
    '"parameters": ',
    '"id": ',
    '"type": ',
    "null",
    "\\ud800",
    "\\u0066",
    "get.it",
}
MARKUP = set("".join(WORDS) + "{}[],; \t\r\n")
TRANSLATED = MARKUP | set(string.printable)  # other formats have words in their markup, and are respelled as JSON
# A call's id and type are dropped, and an escape may be read.
MAY_DROP = re.compile(r'"id"|"type"|\[CALL_ID\]|\\[ubfnrt/]')


def parse(pieces, expected):
    parser = AnswerParser(expected)
    events = [event for at, piece in enumerate(pieces) for event in parser.feed(piece, last=at == len(pieces) - 1)]
    reasoning, content, calls = collect(events)
    assert {name for name, _ in calls} <= TOOLS.keys()
    assert parser.has_calls == bool(calls)
    return reasoning, content, calls, parser.calls_are_whole


def check(data):
    expected, text = SETTINGS[int.from_bytes(data[:1]) % len(SETTINGS)], data[1:].decode(errors="replace")
    reasoning, content, calls, _ = whole = parse([text], expected)
    cuts = [0, *sorted(Random(data).choices(range(len(text) + 1), k=len(text) // 8)), len(text)]
    assert parse([text[start:end] for start, end in pairwise(cuts)], expected) == whole
    assert parse([*text, ""], expected) == whole

    kept = reasoning + content + "".join(arguments for _, arguments in calls)
    kept.encode()  # or no response could carry it
    assert expected.parallel or len(calls) <= 1
    if expected.channels:
        return  # any word in a header is markup
    if not calls and not (expected.thinking or (expected.thoughts and expected.thoughts.opener in text)):
        assert content == text
    elif expected.parallel and not MAY_DROP.search(text):
        assert _beside_markup(kept, expected) == _beside_markup(text, expected)


def _beside_markup(text, expected):
    if expected.calls and not expected.calls.is_object:
        return Counter(character for character in text if character.isprintable() and character not in TRANSLATED)
    return Counter(character for character in text if character not in MARKUP)


def seeds():
    for index, expected in enumerate(SETTINGS):
        thought = f"{expected.thoughts.opener}Why?{expected.thoughts.closer}\n\n" if expected.thoughts else ""
        calls = [("f", {"x": [1, {"é": '}"'}]}), ("get.it", {})]
        yield bytes([index]) + (thought + (write_calls(expected.calls, calls) if expected.calls else "So.")).encode()


def lose_backslashes():
    say = AnswerParser._add_text
    return patch.object(AnswerParser, "_add_text", lambda parser, text: say(parser, text.replace("\\", "")))


ANSWERS = Target(check, seeds, lose_backslashes, [word.encode() for word in sorted(WORDS)])
