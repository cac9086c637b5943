"""Which constraints start in the cheap queue, and that the sandbox has room for the worst of those."""

import bisect

import pytest

from asyncllm import StructuredOutputsParams
from asyncllm.structured.known_cheap import MAX_PARTS, is_known_cheap
from tests.structured.conftest import held_to
from tests.structured.schemas import random_schema
from tests.structured.test_real_model import Person


def chain(link, length):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def record(field, length):
    return {"properties": {f"p{i}": field(i) for i in range(length)}}


LARGEST = {
    "refs": lambda n: chain(lambda ref: ref, n),
    "arrays": lambda n: chain(lambda ref: {"items": ref, "minItems": 100, "maxItems": 100}, n),
    "objects": lambda n: chain(lambda ref: {"properties": {"a": {"properties": {"b": ref}}}}, n),
    "forks": lambda n: chain(lambda ref: {"anyOf": [ref, ref]}, n),
    "optional names": lambda n: {"properties": {f"{i:0256}": {} for i in range(n)}},
    "ranges": lambda n: record(lambda i: {"minimum": -(2**52) + i, "maximum": 2**53 - i, "multipleOf": 97}, n),
    "formats": lambda n: record(lambda i: {"format": ["date-time", "uri", "ipv6"][i % 3]}, n),
    "patterns": lambda n: {"anyOf": [{"pattern": f"{i}?" + ".{1,99}" * 8} for i in range(n)]},
}
NOT_KNOWN_CHEAP = [
    {"allOf": [{"anyOf": [{}, {}]}] * 2},
    {"anyOf": [{}], "type": "object"},
    {"$ref": "#", "properties": {}},
    {"$ref": "#/default", "default": {"maxItems": 10**9}},
    {"type": ["object", "object"]},
    {"required": ["a", "b"], "additionalProperties": {}},
    {"items": {"maxItems": 10**9}},
    {"$defs": {"a": {"pattern": "(a{99}){99}"}}},
    {"prefixItems": [{"pattern": "a{99}{99}"}]},
    {"additionalProperties": {"pattern": r"\pL"}},
    {"pattern": "a", "maxLength": 9},
    {"patternProperties": {}},
    {"const": "a" * 257},
    {"enum": [[1]]},
    {"minimum": 1e-300},
    {"multipleOf": 0.01},
    {"properties": {"a": 1}},
    {"required": [[]], "type": {}, "oneOf": [{"type": []}], "properties": []},
]


def test_common_constraints_are_known_cheap():
    schemas = [Person.model_json_schema(), *map(random_schema, range(100))]
    others = [{"json_object": True}, {"choice": ["tea", "coffee"]}, {"regex": r"[a-z._+-]+@\w{2,9}\.org"}]
    for constraint in [*({"json": schema} for schema in schemas), *others]:
        assert is_known_cheap(StructuredOutputsParams(**constraint)), constraint


def test_all_else_is_not_known_cheap():
    others = [{"grammar": 'start: "a"'}, {"regex": "a{100}"}, {"json_object": True, "whitespace_pattern": " "}]
    for constraint in [*({"json": schema} for schema in NOT_KNOWN_CHEAP), *others, {"choice": ["a"] * (MAX_PARTS + 1)}]:
        assert not is_known_cheap(StructuredOutputsParams(**constraint)), constraint


@pytest.mark.parametrize("name", LARGEST)
async def test_the_largest_cheap_schemas_are_accepted(llm, name):
    def of(size):
        return StructuredOutputsParams(json=LARGEST[name](size))

    too_large = bisect.bisect(range(MAX_PARTS + 1), False, key=lambda size: not is_known_cheap(of(size)))
    assert 50 < too_large <= MAX_PARTS
    assert await llm._engine.guides.prepare(held_to({"json": LARGEST[name](too_large - 1)}))
