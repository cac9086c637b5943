"""What the grammars allow and forbid, tried on llguidance with no model."""

from dataclasses import replace

import pytest
from llguidance import LLMatcher

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import read_tools
from asyncllm.chat.tools.grammar import constrain
from asyncllm.chat.tools.parser import AnswerFormat
from asyncllm.server.openai.chat_input import read_tool_choice
from asyncllm.structured.guides import read_vocabulary
from asyncllm.structured.matcher import OPTIONS, build_tokenizer
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.sampling_params import StructuredOutputsParams
from tests.chat.tools.models import FAMILIES, THINKERS
from tests.chat.tools.test_server import HERMES_TEXT, NAMED, STRICT, TIME, TOOLS, TWO_CALLS, WEATHER


def checker(family, folder):
    tokenizer = Tokenizer.load(family.write(folder))
    chat_format, vocabulary = (
        ChatFormat(tokenizer, None, None),
        build_tokenizer(read_vocabulary(tokenizer, len(tokenizer))),
    )

    def allows(text, tools=None, choice=None, parallel=True, asked=None, thinking=False):
        """`text` may be in pieces, each tokenized alone."""
        tool_config = read_tools(tools, read_tool_choice(choice), parallel)
        calls = chat_format.tools.calls if tools else None
        expected = AnswerFormat(calls, tool_config.tools, tool_config.parallel, chat_format.thoughts, thinking)
        lark = constrain(chat_format, replace(expected, json_or_calls=True), tool_config, asked).grammar
        matcher = LLMatcher(vocabulary, lark + OPTIONS, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for piece in [text] if isinstance(text, str) else text:
            for token in tokenizer.encode(piece):
                if not matcher.compute_logit_bias()[token] or not matcher.consume_token(token):
                    return False
        return matcher.is_accepting()

    return allows


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_held_to_their_schemas(name, tmp_path):
    allows, good = checker(FAMILIES[name], tmp_path), TWO_CALLS[name]
    bad = good.replace("Zürich", "Bern")
    assert allows(good, TOOLS, "required")
    for text in (bad, good.replace("time", "date"), "", "Hello", f"Hello{good}", f"{good}Hello"):
        assert not allows(text, TOOLS, "required")
    assert not allows(good, TOOLS, "required", parallel=False)
    assert not allows(good, TOOLS, NAMED)

    for text in (good, "", "Hello <tool> {}\n"):
        assert allows(text, STRICT)
    assert allows(f"Hello\n{good}", STRICT) or name == "llama"
    assert allows(bad, [WEATHER, STRICT[1]])
    for text in (bad, f"Hello\n{bad}", list(bad), " " + bad.removeprefix("<|python_tag|>")):
        assert not allows(text, [STRICT[0], TIME])

    person = StructuredOutputsParams(json={"properties": {"name": {"type": "string"}}, "type": "object"})
    for text in (good, '{"name": "Ann"}', '{"name":"weather", "age": 3}'):
        assert allows(text, TOOLS, asked=person)
    assert not allows("Hello", TOOLS, asked=person)


@pytest.mark.parametrize("kind", THINKERS)
def test_a_thought_is_free_and_what_follows_it_is_not(kind, tmp_path):
    allows = checker(THINKERS[kind], tmp_path)
    for asked in ({"choice": ["yes"]}, {"regex": "y.s"}, {"grammar": 'start: answer\nanswer: "yes"'}):
        yes = {"asked": StructuredOutputsParams(**asked)}
        for text in ("yes", "<think></think>yes", "<think>\nno < é\n</think>\n\nyes"):
            assert allows(text, **yes)
        for text in ("no", "<think>a</think>no", "<think>yes", ["<think>", *"</think>no", "</think>yes"]):
            assert not allows(text, **yes)
        assert allows("no</think>yes", thinking=True, **yes)
        assert not allows("yes", thinking=True, **yes)
    for choice in ("auto", "required"):
        assert allows(f"<think>a</think>\n\n{HERMES_TEXT}", STRICT, choice)
        assert not allows(f"<think>a</think>\n\n{HERMES_TEXT.replace('Zürich', 'Bern')}", STRICT, choice)
    assert allows("<think>a</think>\n\nHello", STRICT)
