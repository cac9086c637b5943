"""Schemas as Zod and pydantic write them. Each grammar must accept the values that `jsonschema` does, and no others."""

import enum
import itertools
import json
import pathlib
import re
import uuid
import zlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from asyncllm import StructuredOutputsParams, VLLMValidationError
from asyncllm.structured import string_rules
from asyncllm.structured.lark import as_grammar
from asyncllm.structured.matcher import Matcher, build_tokenizer
from asyncllm.structured.messages import MatcherSpec, Vocabulary

END = 255
TOKENIZER = build_tokenizer(Vocabulary([*(bytes([byte]) for byte in range(END)), b"<end>"], [END]))


def acceptor(schema):
    spec = MatcherSpec(zlib.compress(as_grammar(StructuredOutputsParams(json=schema)).encode()), frozenset([END]))

    def accepts(value):
        matcher, last = Matcher(spec, TOKENIZER), []
        for token in (*json.dumps(value, ensure_ascii=False).encode(), END):
            if not int.from_bytes(matcher.advance(last), "little") >> token & 1:
                return False
            last = [token]
        return True

    return accepts


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def texts(alphabet, longest):
    return ["".join(one) for length in range(longest + 1) for one in itertools.product(alphabet, repeat=length)]


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}} | more


def holding(schema, **more):
    return {"type": "object", "properties": {"a": schema}} | more


class Letter(enum.StrEnum):
    A = "a"
    DOT = "."


OBJECTS = [
    {},
    {"a": "x"},
    {"a": None},
    {"a": 1, ".": 2},
    *({name: 1} for name in ("", "a", "b", ".", "ab", "é\n", "abc")),
]
ARRAYS = [list(one) for size in range(4) for one in itertools.product(["a", ".", 1, True], repeat=size)]
NEVER = {"not": {}}
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@[a-z]+$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
EQUAL = {
    "any names": (record({"type": "string"}), OBJECTS),
    "names of an enum": (schema_of(dict[Letter, int]), OBJECTS),
    "all names of an enum": (record({"type": "string", "enum": ["a", "."]}, required=["a", "."]), OBJECTS),
    "names by length": (record({"minLength": 1, "maxLength": 2}), OBJECTS),
    "names by pattern": (record({"type": "string", "pattern": "^a"}), OBJECTS),
    "a property with no value": (holding(NEVER), OBJECTS),
    "a definition with no value": (holding({"$ref": "#/$defs/n"}, **{"$defs": {"n": NEVER}}), OBJECTS),
    "optional and nullable": (holding({"anyOf": [{"anyOf": [NEVER, {"type": "string"}]}, {"type": "null"}]}), OBJECTS),
    "an unused definition": (holding({}, **{"$defs": {"n": {"uniqueItems": True}}}), OBJECTS),
    "a set of an enum": (schema_of(set[Letter]), ARRAYS),
    "a set of a size": (schema_of(pydantic.conset(Literal["a", ".", 1], min_length=1, max_length=2)), ARRAYS),
    "true is not 1": ({"type": "array", "items": {"enum": [1, True, 1.0]}, "uniqueItems": True}, ARRAYS),
    "a set of one": (schema_of(pydantic.conset(str, max_length=1)), ARRAYS),
    "no set": ({"type": "array", "uniqueItems": False}, ARRAYS),
    "a path": (schema_of(pathlib.Path), ["", "a/b", 1]),
    "a check of Zod's": ({"type": "string", "format": "starts_with", "pattern": "^a.*"}, texts("ab", 2)),
    "an e-mail address": ({"type": "string", "pattern": EMAIL}, [f"{one}@a" for one in texts("a.", 4)]),
    "two look-aheads": ({"type": "string", "pattern": r"^(?=.*[(]|b)(?=.*\d).{3}$"}, texts("b(1", 3)),
    "a decimal": ({"type": "string", "pattern": DECIMAL + r"\d*\.?\d{0,1}0*$"}, texts("-.01", 4)),
}


@pytest.mark.parametrize("name", EQUAL)
def test_the_rewritten_schema_is_equal(name):
    schema, values = EQUAL[name]
    expected = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
    assert list(map(acceptor(schema), values)) == expected


@pytest.mark.parametrize("pointed", [r"\d{0,1}\.\d{0,1}", r"\d*\.\d*"])
def test_a_decimal_with_max_digits_is_also_held_to_its_end(pointed):
    pattern = DECIMAL + rf"(?:\d{{0,1}}|(?=[\d.]{{1,3}}0*$){pointed}0*$)"
    values, accepts = [*texts(".01", 4), "1x", "-1", "+.1"], acceptor({"type": "string", "pattern": pattern})
    assert [accepts(one) for one in values] == [bool(re.fullmatch(pattern, one)) for one in values]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


UUIDS = ["a8098c1a-f86e-11da-bd1a-00112444be1e", "16fd2706-8baf-433b-82eb-8c7fada847da", "a"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pydantic.UUID4, UUIDS),
        (dict[uuid.UUID, int], [{one: 1} for one in UUIDS]),
        (pydantic.Base64Bytes, ["", "YQ==", "YWI=", "YWJj", "Y"]),
        (pydantic.IPvAnyAddress, ["1.2.3.4", "::1", "a"]),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], [{}, {"kind": "cat"}, {"kind": "cow"}]),
    ],
)
def test_what_pydantic_checks_beyond_the_schemas_keywords_is_enforced(kind, values):
    def is_valid(value):
        try:
            pydantic.TypeAdapter(kind).validate_json(json.dumps(value))
        except pydantic.ValidationError:
            return False
        return True

    assert list(map(acceptor(schema_of(kind)), values)) == list(map(is_valid, values))


def test_zods_duration():
    accepts = acceptor({"type": "string", "format": "duration", "pattern": string_rules.ZOD_DURATION})
    assert [accepts(one) for one in ("P1W", "P1DT2H", "P", "PT")] == [True, True, False, False]


MANY = {"enum": ["a"] * 9000}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (schema_of(set[str]), "uniqueItems"),
        (schema_of(set[Literal[tuple("abcdefghijklmnop")]]), "uniqueItems"),
        ({"type": "array", "items": {"enum": [1]}, "prefixItems": [{}], "uniqueItems": True}, "uniqueItems"),
        (record({"pattern": "^a", "maxLength": 2}), "propertyNames"),
        (record({"enum": [1, 2]}), "propertyNames"),
        (record({"pattern": "^a"}, properties={"b": {}}), "propertyNames"),
        (record({"$ref": "#/$defs/any"}, **{"$id": "a:b", "$defs": {"any": {"const": "a"}}}), "propertyNames"),
        ({"anyOf": [record({"$ref": "#/$defs/many"})] * 40}, r"\$ref"),
        ({"not": {"type": "null"}}, "not"),
        ({"type": "string", "format": "jwt"}, "the format 'jwt'"),
        ({"type": "string", "format": "iri", "pattern": "a"}, "the format 'iri'"),
        *(({"pattern": one}, "the pattern .*") for one in ("^(?!a)b", "^(?=a)b|c", "a(?=b)", "^(?=a)?b", r"\ba")),
    ],
)
def test_what_has_no_equal_is_refused_by_keyword_and_property(schema, keyword):
    with pytest.raises(
        VLLMValidationError, match=f"structured_outputs has a schema with {keyword} in the property 'a'"
    ):
        acceptor(holding(schema, **{"$defs": {"any": {}, "many": MANY}}))
