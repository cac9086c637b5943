"""What is refused, what is cached, and that nobody else waits for it."""

import asyncio
import json
import select
import socket
import threading

import pytest

from asyncllm import StructuredOutputsParams, VLLMValidationError
from asyncllm.server.structured import read_constraint
from asyncllm.structured import grammar, guides, trial
from tests.engine.helpers import gated, run, until
from tests.gil import releases_the_gil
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


def test_a_trial_is_bounded_in_time_and_memory():
    assert not trial.survives(f"start: /{'a?' * 50_000}/")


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


@pytest.fixture
def compiled(monkeypatch):
    """Each grammar that is compiled."""
    lines, build = [], grammar.Grammar
    monkeypatch.setattr(grammar, "Grammar", lambda lark, *rest: lines.append(lark) or build(lark, *rest))
    return lines


async def test_the_last_grammars_are_compiled_once(llm, compiled, monkeypatch):
    monkeypatch.setattr(guides, "CACHED_GRAMMARS", 2)
    await asyncio.gather(*(answers(llm, {"regex": "a"}) for _ in range(8)))
    for regex in "bacab":
        await answers(llm, {"regex": regex})
    assert compiled == [f"start: /{regex}/" for regex in "abcb"]


async def test_a_much_used_grammar_is_compiled_afresh(llm, compiled, monkeypatch):
    monkeypatch.setattr(grammar, "TOKENS_PER_COMPILE", 10)
    for _ in range(3):
        await answers(llm, {"regex": "a{5}"})
    assert len(compiled) == 2


async def test_the_vocabulary_is_read_once_and_off_the_loop(llm, monkeypatch):
    threads, read = [], grammar.read_vocabulary
    monkeypatch.setattr(grammar, "read_vocabulary", lambda *args: threads.append(threading.get_ident()) or read(*args))
    await asyncio.gather(*(answers(llm, {"regex": regex}) for regex in "abcd"))
    (thread,) = threads
    assert thread != threading.get_ident()


async def test_slow_compiles_hold_up_nobody_and_can_be_aborted(llm, monkeypatch):
    await answers(llm, {"regex": "(cached)"})
    monkeypatch.setattr(trial, "survives", lambda lark: True)
    with gated(trial, "survives") as gate:
        slow = [
            asyncio.create_task(run(llm, "Go:", held_to({"regex": f"({i})"}), request_id="slow")) for i in range(45)
        ]
        await until(gate.reached.is_set)
        async with asyncio.timeout(20):
            assert (await answers(llm, {"regex": "(cached)"}))[0].text == "cached"
            assert (await answers(llm, {"json": {"const": 7}}))[0].text == "7"
            await llm.render_chat([{"role": "user", "content": "Hello"}])
        await llm.abort("slow")
    assert {output.outputs[0].finish_reason for output in await asyncio.gather(*slow)} == {"abort"}


async def test_llguidance_compiles_without_the_gil(llm):
    vocabulary = grammar.read_vocabulary(llm.tokenizer, 259)
    lark = "start: %json " + json.dumps({"properties": {f"p{i}": {"maxLength": i} for i in range(1000)}})
    assert releases_the_gil(lambda: grammar.LLMatcher(vocabulary, lark))
