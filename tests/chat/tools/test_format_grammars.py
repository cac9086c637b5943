"""Each format's grammar on llguidance: it allows the model's own calls, and all that it allows fits the schema."""

import json
import random
from functools import cache

import jsonschema
import pytest
import tokenizers
from llguidance import LLMatcher

from asyncllm.chat.tools import formats
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import AUTO, ToolChoice, read_tools
from asyncllm.chat.tools.grammar import constrain, forbid_calls
from asyncllm.chat.tools.parser import AnswerFormat
from asyncllm.chat.tools.writer import write_calls
from asyncllm.structured.guides import read_vocabulary
from asyncllm.structured.lark import as_grammar
from asyncllm.structured.matcher import OPTIONS, build_tokenizer
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import VLLMValidationError
from tests.chat.tools.samples import ARGUMENTS, CALLS, LISTED, NAME, PARAMETERS, function, parse

REQUIRED = ToolChoice("required")
THOUGHTS = {formats.HARMONY: formats.HARMONY_THINK, formats.GEMMA4: formats.GEMMA4_THINK}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
PROPERTIES = {
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "choice": {"enum": ["1", "a b", "null"]},
    "maybe": {"anyOf": [{"$ref": "#/properties/choice"}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50, "maximum": 60}]},
    "on off": {"type": "boolean"},
    "tree": {"$ref": "#/$defs/tree"},
    "never": {"not": {}},
}
HARD = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["choice", "code"],
    "additionalProperties": {"type": "integer", "minimum": 0, "maximum": 9},
    "$defs": {"tree": TREE | {"additionalProperties": False}},
}
every_format = pytest.mark.parametrize("calls", formats.ALL_CALLS, ids=lambda calls: calls.name)


@cache
def vocabulary_with(markers):
    """A token for each byte, and a special token for each marker."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: at for at, one in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(markers))
    tokenizer = Tokenizer(backend, {}, {})
    return tokenizer, build_tokenizer(read_vocabulary(tokenizer, len(tokenizer)))


class Grammar:
    def __init__(self, calls, listed, choice=REQUIRED, as_tokens=True, parallel=True):
        config, thoughts = read_tools(listed, choice, parallel), THOUGHTS.get(calls, formats.THINK)
        self.expected = AnswerFormat(calls, config.tools, parallel, thoughts)
        markers = (*calls.markers, *(thoughts.markers if calls in THOUGHTS else ()))
        self.tokenizer, vocabulary = vocabulary_with(markers if as_tokens else ())
        chat_format = ChatFormat(self.tokenizer)
        if choice.mode == "none":
            constraint = forbid_calls(chat_format, self.expected, calls)
        else:
            constraint = constrain(chat_format, self.expected, config, None)
        self.matcher = LLMatcher(vocabulary, as_grammar(constraint) + OPTIONS, log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def allows(self, text):
        matcher, tokens = self.matcher.deep_copy(), self.tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def sample(self, rng):
        """An answer of random tokens, which favours those that end things."""
        matcher, written = self.matcher.deep_copy(), b""
        pieces = [self.tokenizer.token_bytes(token) for token in range(len(self.tokenizer))]
        weights = [100 if len(one) > 1 or one in b'"}])<\n:=>,' else 5 if one.isalnum() else 1 for one in pieces]
        while not (matcher.is_accepting() and written):
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[: len(pieces)]) if bias]
            (token,) = rng.choices(allowed, [weights[token] for token in allowed])
            assert matcher.consume_token(token), written
            written += pieces[token]
        return written.decode()


def own_calls(calls, called):
    return write_calls(calls, called[:1] if calls is formats.HARMONY else called)


def reply(calls, text):
    return f"<|channel|>final<|message|>{text}" if calls is formats.HARMONY else text


@every_format
@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
def test_the_models_own_calls_are_allowed_and_wrong_ones_are_not(calls, as_tokens):
    thoughts = THOUGHTS.get(calls, formats.THINK)
    thought = f"{thoughts.opener}a < b{thoughts.closer}"
    called = [(NAME, ARGUMENTS | {"text": ARGUMENTS["text"].replace("[TOOL_CALLS]", "")}), CALLS[1]]
    good, bad = own_calls(calls, called), own_calls(calls, [(NAME, {"text": "a", "count": [1]})])
    forced = Grammar(calls, LISTED, REQUIRED, as_tokens)
    assert forced.allows(good)
    assert forced.allows(thought + good)
    for text in (bad, own_calls(calls, [(NAME, {"zip": "a"})]), reply(calls, "Hello"), good + "Hello"):
        assert not forced.allows(text)

    strict = Grammar(calls, [function(NAME, PARAMETERS, strict=True), function("now")], AUTO, as_tokens)
    for text in (good, thought + reply(calls, "Hello"), own_calls(calls, [("now", {"a": "b", "c": [{"d": 1}]})])):
        assert strict.allows(text)
    if calls is not formats.HARMONY:
        assert strict.allows(f"Wait.\n{good}") or calls.bare
        thought += "\n\n"
    assert strict.allows(thought + good)
    assert not strict.allows(bad)
    assert not strict.allows(thought + bad)
    thought = thought.rstrip()

    forbidden = Grammar(calls, LISTED, ToolChoice("none"), as_tokens)
    assert forbidden.allows(thought + reply(calls, "Hello <b>"))
    assert not forbidden.allows(good)


@pytest.mark.parametrize(
    "calls",
    [formats.QWEN_XML, formats.GLM, formats.DEEPSEEK_V41, formats.GEMMA4, formats.LFM2],
    ids=lambda calls: calls.name,
)
def test_whatever_a_grammar_allows_is_read_as_arguments_that_fit(calls):
    grammar, rng, seen = Grammar(calls, [function("f", HARD)], parallel=False), random.Random(0), set()
    if calls not in THOUGHTS:  # a random model would hardly ever end a thought in plain text
        grammar.matcher.consume_tokens(grammar.tokenizer.encode("<think></think>"))
    for _ in range(8):
        text = grammar.sample(rng)
        _, content, ((_, arguments),), are_whole = parse([text], grammar.expected)
        assert (content, are_whole) == ("", True), text
        jsonschema.validate(json.loads(arguments), HARD)
        seen |= json.loads(arguments).keys()
    assert len(seen) > 3


NEVER = {"not": {}}


@pytest.mark.parametrize(
    ("schema", "more", "good", "bad"),
    [
        ({"propertyNames": {"$ref": "#/$defs/name"}}, {"$defs": {"name": {"enum": ["k"]}}}, {}, {"j": 1}),
        ({"anyOf": [NEVER, {"type": "string"}]}, {}, "x", None),
        ({"anyOf": [{"type": "integer"}, NEVER, {"type": "null"}]}, {}, 1, "x"),
        ({"type": "array", "items": NEVER}, {}, [], [1]),
        ({"type": "integer"}, {"additionalProperties": NEVER}, 1, "x"),
        ({"$ref": "#"}, {"$id": "https://example.com/f"}, {}, 1),
    ],
    ids=["typed keys", "optional", "union", "empty list", "no other keys", "recursive with an id"],
)
def test_what_can_be_enforced_in_json_can_be_in_other_formats(schema, more, good, bad):
    parameters = {"properties": {"a": schema, "b": {"enum": []}}} | more
    for calls in (formats.QWEN_XML, formats.GEMMA4, formats.LFM2):
        grammar = Grammar(calls, [function("f", parameters)])
        assert grammar.allows(write_calls(calls, [("f", {"a": good})]))
        assert not grammar.allows(write_calls(calls, [("f", {"b": good})]))
        if calls is not formats.QWEN_XML or bad is not None:  # there, None is spelt as a string is
            assert not grammar.allows(write_calls(calls, [("f", {"a": bad})]))


def test_what_cannot_be_enforced_is_refused_with_the_tools_name():
    inner = {"$id": "https://example.com/a", "$ref": "#/$defs/t", "$defs": {"t": {"type": "boolean"}}}
    for parameters, words in (
        ({"anyOf": [{"required": ["a"]}]}, "anyOf"),
        ({"properties": {"a>b": {}}}, "a>b"),
        ({"properties": {"a": inner}, "$defs": {"t": {"type": "null"}}}, "inner"),
    ):
        with pytest.raises(VLLMValidationError, match=f"function 'f' has .*{words}"):
            Grammar(formats.QWEN_XML, [function("f", parameters)])


def test_a_large_schema_that_every_argument_refers_to_is_refused_early():
    properties = {f"a{number}": {"items": {"$ref": "#/$defs/large"}, "title": str(number)} for number in range(100)}
    parameters = {"properties": properties, "$defs": {"large": {"description": "a" * 100_000}}}
    with pytest.raises(VLLMValidationError, match="The grammar for tools has over"):
        Grammar(formats.QWEN_XML, [function("f", parameters)])


def test_so_is_one_that_gives_every_argument_the_same_rule():
    properties = {f"a{number}": {"$ref": "#/$defs/large"} for number in range(100)}
    parameters = {"properties": properties, "$defs": {"large": {"description": "a" * 100_000}}}
    with pytest.raises(VLLMValidationError, match="too many parameters that refer"):
        Grammar(formats.QWEN_XML, [function("f", parameters)])
