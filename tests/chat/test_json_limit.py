import json

import pytest

from asyncllm import VLLMValidationError
from asyncllm.chat.conversation import Conversation
from asyncllm.chat.tools.formats import PLAIN

QUESTION = {"role": "user", "content": "Why?"}


def nested(depth, width):
    return {"a": json.loads("[" * depth + "0," * width + "0" + "]" * depth)}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([QUESTION], [nested(100, 12_000)] * 2, "once for every level"),
        ([calling(json.dumps(nested(100, 12_000)))], [nested(100, 12_000)], "once for every level"),
        ([calling('{"a": [' + "[]," * 70_000 + "0]}")] * 2, None, "commas, brackets and braces"),
    ],
    ids=["tools", "tools and calls", "flat calls"],
)
def test_json_that_would_be_far_larger_when_parsed_or_indented_is_refused(messages, tools, cause):
    Conversation.read([QUESTION, calling(json.dumps(nested(100, 12_000)))], None, None, PLAIN)
    with pytest.raises(VLLMValidationError, match=cause):
        Conversation.read(messages, tools, None, PLAIN)
