"""What is refused, and what is cached."""

import asyncio
import json
import select
import socket
import threading
import zlib

import pytest

from asyncllm import AsyncLLM, StructuredOutputsParams, VLLMValidationError
from asyncllm.server.api.structured import read_constraint
from asyncllm.structured import guides, matcher
from asyncllm.structured.messages import MatcherSpec, Vocabulary
from tests.structured.conftest import answers, held_to


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


REFS = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(6000)} | {"6000": {}}}
REFUSED = {
    "not JSON": ({"json": "{"}, "not JSON"),
    "a set": ({"json": {"enum": {1}}}, "not JSON"),
    "NaN": ({"json": '{"const": NaN}'}, "not JSON"),
    "no object": ({"json": "[]"}, "an object"),
    "surrogate in a schema": ({"json": '{"const": "\\ud800"}'}, "surrogate"),
    "surrogate": ({"choice": ["\ud800"]}, "surrogate"),
    "keyword": ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
    "unsatisfiable": ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
    "endless": ({"json": {"$ref": "#"}}, "no token can continue"),
    "deep": ({"json": nested(65)}, "more than 64 deep"),
    "deeper than Python": ({"json": nested(100_000)}, "more than 64 deep"),
    "large": ({"json": {"title": "a" * 2**18}}, "at most 262144"),
    "rounded const": ({"json": {"items": {"enum": [{"id": 2**53 + 1}]}}}, "integers are within"),
    "rounded bound": ({"json": {"type": "integer", "minimum": 2**62 + 1}}, "allow a number within"),
    "no such date": ({"json": {"type": "string", "format": "date", "pattern": "^2023-02-29"}}, "Unsatisfiable"),
    "repeated names": ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
    "moved pointer": ({"json": {"items": {"$id": "a:b", "$ref": "#/x", "x": {"format": "date"}}}}, "inner \\$id"),
    "no whitespace": ({"json_object": True, "whitespace_pattern": "[ *]"}, "spaces, tabs"),
    "surrogate as whitespace": ({"json_object": True, "whitespace_pattern": "\ud800"}, "surrogate"),
    "look-ahead": ({"regex": "a(?=b)"}, "look-around"),
    "backslash": ({"regex": "a\\"}, "backslash"),
    "long and invalid": ({"regex": "a" * 10_000 + "("}, "unclosed"),
    "optionals": ({"regex": "xyz" + "a?" * 5000}, "5000 optional parts"),
    "lark": ({"grammar": "start: a\na: missing"}, "missing"),
    "special token": ({"grammar": "start: <nothing>"}, "nothing"),
    "gbnf": ({"grammar": "root ::= ("}, "neither Lark"),
    "long gbnf": ({"grammar": 'a ::= "a"\n' * 513}, "512 rules"),
    # Each of these overflows the stack of the process that compiles it.
    "chain of refs": ({"json": REFS}, "too complex"),
    "chain of rules": ({"grammar": "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(15_000))}, "too complex"),
}


@pytest.mark.parametrize("name", REFUSED)
async def test_a_bad_constraint_is_refused_before_the_stream_exists(llm, name):
    constraint, cause = REFUSED[name]
    with pytest.raises(VLLMValidationError, match=cause) as raised:
        await llm.submit("Go:", held_to(constraint))
    assert raised.value.parameter == "structured_outputs"
    assert len(str(raised.value)) < 500


async def test_the_deepest_schema_works(llm):
    (answer,) = await answers(llm, {"json": nested(64) | {"type": "boolean"}})
    assert answer.text in ("true", "false")


async def test_a_ref_is_never_fetched(llm, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"type": "null"}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.json", (tmp_path / "a.json").as_uri()):
            with pytest.raises(VLLMValidationError, match="does not fetch"):
                await answers(llm, {"json": {"$ref": url}})
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"regex": "a", "json": {}},
        {"json_object": False},
        {"choice": []},
        {"choice": "ab"},
        {"structural_tag": "{}"},
    ],
)
def test_exactly_one_sound_constraint_is_needed(fields):
    with pytest.raises(VLLMValidationError):
        StructuredOutputsParams(**fields)


def test_a_requests_fields_become_one_constraint():
    assert read_constraint({"type": "text"}, {"json": None}) is None
    assert read_constraint({"type": "text"}, {"regex": "a"}) == StructuredOutputsParams(regex="a")
    compact = {"disable_any_whitespace": True}
    assert read_constraint({"type": "json_object"}, compact) == StructuredOutputsParams(json_object=True, **compact)
    for response_format, structured_outputs in [
        ({"type": "xml"}, None),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, None),
        ({"type": "json_object"}, {"regex": "a"}),
        (None, {"regex": 1}),
        (None, {"regex": "a", "_parameter": "b"}),
    ]:
        with pytest.raises(VLLMValidationError) as raised:
            read_constraint(response_format, structured_outputs)
        assert raised.value.parameter == ("structured_outputs" if structured_outputs else "response_format")


def test_the_last_grammars_are_compiled_once(monkeypatch):
    compiled, build = [], matcher.LLMatcher

    def record(tokenizer, lark, **options):
        compiled.append(lark)
        return build(tokenizer, lark, **options)

    monkeypatch.setattr(matcher, "LLMatcher", record)
    tokenizer, most = matcher.build_tokenizer(Vocabulary([b"a"], [])), matcher.CACHED_GRAMMARS
    for count in [*range(most), *range(most), most, 0]:
        matcher.Matcher(MatcherSpec(zlib.compress(f"start: /a{{{count}}}/".encode()), frozenset()), tokenizer)
    assert len(compiled) == most + 2


async def test_the_vocabulary_is_read_once_and_off_the_loop(tiny_model, monkeypatch):
    threads, read = [], guides.read_vocabulary
    monkeypatch.setattr(guides, "read_vocabulary", lambda *args: threads.append(threading.get_ident()) or read(*args))
    async with AsyncLLM(tiny_model) as llm:
        await asyncio.gather(*(answers(llm, {"regex": regex}) for regex in ("a", "b", "(c)", "(d)")))
    (thread,) = threads
    assert thread != threading.get_ident()
