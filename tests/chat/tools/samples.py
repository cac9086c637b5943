"""A tool with awkward parameters, and a way to read an answer as a client would."""

import json

from asyncllm.chat.tools.config import AUTO, read_tools
from asyncllm.chat.tools.parser import AnswerParser
from tests.chat.collect import collect

NAME = "mcp:files/fs.write-all"
ARGUMENTS = {
    "text": '\n "Zürich" isn\'t 😀 <b>\\n</b> <think> [TOOL_CALLS] {x: 1}, a\\\tb\n',
    "zip": "01234",
    "digits": "42",
    "word": "null",
    "quoted": '"a"',
    "json_text": '{"a": 1}',
    "empty": "",
    "count": -3,
    "ratio": 1.5e-7,
    "on": True,
    "note": None,
    "nested": {"k": ["1", 2, False, None, {"é": "a, b: 'c'\n"}], "none": {}},
    "list": [],
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": _TYPES.get(type(value), ["string", "null"]), "description": "A"}
        for key, value in ARGUMENTS.items()
    },
    "required": ["text"],
}


def function(name, parameters=None, **more):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "B", "parameters": parameters} | more}


LISTED = [function(NAME, PARAMETERS), function("now")]
TOOLS = read_tools(LISTED, AUTO, True).tools
CALLS = [(NAME, ARGUMENTS), ("now", {})]


def parse(pieces, answer_format):
    """Reasoning, content, calls and whether they are whole."""
    parser = AnswerParser(answer_format)
    events = [event for at, piece in enumerate(pieces) for event in parser.feed(piece, last=at == len(pieces) - 1)]
    return *collect(events), parser.calls_are_whole


def read(text, answer_format):
    """Reasoning, content and decoded calls. They must be whole, and the same a character at a time."""
    reasoning, content, calls, are_whole = at_once = parse([text], answer_format)
    assert parse([*text, ""], answer_format) == at_once
    assert are_whole, calls
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def exactly(value):
    """For comparing values, since True == 1 == 1.0 in Python."""
    return json.dumps(value, sort_keys=True)
