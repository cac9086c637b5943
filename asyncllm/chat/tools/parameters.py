"""Reads a tool's schema, for the formats whose arguments are not JSON.

The parser needs each argument's type. A grammar needs the arguments one by one, since only JSON can be given to
llguidance whole. A schema that no grammar enforces has not been checked, so any keyword may have any value.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.structured.rewrites import allows_nothing
from asyncllm.structured.subschemas import DEFINITIONS, resolve_pointer, subschemas

Schema = Mapping[str, Any]

ANY_VALUE: Schema = {}
_MAX_REFERENCES = 16  # in a row
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# The keywords of JSON Schema that rule values out. Any other is an annotation.
_ASSERTIONS = {
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}


class Text(NamedTuple):
    """A schema of strings that is simple enough to enforce on text without quotes."""

    choices: tuple[str, ...] | None = None
    shortest: int = 0
    longest: int | None = None
    nullable: bool = False


class Member(NamedTuple):
    key: str
    schema: object
    required: bool


class Members(NamedTuple):
    listed: list[Member]
    others: object  # the schema of any other key; False if there may be none


class Parameters:
    """Each method takes a part of the tool's schema, whose references lead into the whole."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def resolved(self, schema: object) -> Schema:
        """The schema itself, or the one that it only refers to."""
        for _ in range(_MAX_REFERENCES):
            if not isinstance(schema, Mapping):
                break
            match schema:
                case {"$ref": str(reference)}:
                    word, target = "$ref", self._target(reference)
                case {"allOf": [target]}:
                    word = "allOf"
                case {"anyOf": [{"not": _} as first, target]} if allows_nothing(first):  # an optional value of Zod 3
                    word = "anyOf"
                case _:
                    break
            beside = assertions(schema) - {word}
            if not isinstance(target, Mapping) or any(schema[one] != target.get(one) for one in beside):
                break
            schema = target
        return schema if isinstance(schema, Mapping) else ANY_VALUE if schema else {"not": {}}

    def is_possible(self, schema: object) -> bool:
        """False if it plainly allows no value. llguidance refuses such a schema when it stands alone."""
        return not allows_nothing(self.resolved(schema))

    def has_unclear_references(self) -> bool:
        """Below an inner `$id`, a pointer starts from there and not from the root."""
        root, *inner = subschemas(dict(self.root))
        return any("$id" in one for one in inner) and any("$ref" in one for one in (root, *inner))

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have, with integers as numbers. Empty if the schema does not say."""
        types: set[str] = set()
        for schema in self._branches([self.schema_of(key)]):
            if isinstance(values := _values(schema), list):
                types.update(map(_type_of, values))
            elif "type" in schema:
                types.update("number" if name == "integer" else name for name in _type_names(schema))
        return types

    def schema_of(self, key: str) -> object:
        for schema in self._branches([self.root]):
            if isinstance(properties := schema.get("properties"), Mapping) and key in properties:
                return properties[key]
        return self.resolved(self.root).get("additionalProperties", ANY_VALUE)

    def text(self, schema: object) -> Text | None:
        schema = self.resolved(schema)
        if assertions(schema) == {"anyOf"} and isinstance(schema["anyOf"], list):
            others = [one for one in map(self.resolved, schema["anyOf"]) if not _is_null(one)]
            text = _text(others[0]) if len(others) == 1 else None
            return text and text._replace(nullable=text.nullable or len(schema["anyOf"]) > 1)
        return _text(schema)

    def beyond_members(self, schema: object) -> set[str]:
        """The keywords of an object's schema that can't be enforced one member at a time."""
        schema = self.resolved(schema)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        simple = {
            "type": schema.get("type") == "object",
            "properties": isinstance(properties, Mapping),
            "required": isinstance(required, list) and all(isinstance(key, str) for key in required),
            "additionalProperties": True,
            "propertyNames": schema.get("propertyNames") in (True, {}, {"type": "string"}),
        }
        return {word for word in assertions(schema) | {"type"} if not simple.get(word)}

    def members(self, schema: object) -> Members:
        """For a schema that has nothing `beyond_members`. If it lists keys, others must be allowed expressly."""
        schema = self.resolved(schema)
        properties, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        others = schema.get("additionalProperties", ANY_VALUE)
        listed = [Member(key, properties.get(key, others), key in required) for key in {**properties, **required}]
        possible = [one for one in listed if one.required or self.is_possible(one.schema)]
        is_open = ("additionalProperties" in schema or not properties) and self.is_possible(others)
        return Members(possible, others if is_open and len(possible) == len(listed) else False)

    def standalone(self, schema: object) -> dict[str, Any]:
        """A copy of the schema that has all that it refers to."""
        names: dict[int, str] = {}
        copies = [_copy(schema if isinstance(schema, Mapping) else self.resolved(schema))]
        for copy in copies:  # the loop also visits what it appends
            for one in subschemas(copy):
                if (target := self._target(one.get("$ref"))) is not None:
                    if id(target) not in names:
                        names[id(target)] = f"part{len(copies)}"
                        copies.append(_copy(target))
                    one["$ref"] = f"#/$defs/{names[id(target)]}"
        return copies[0] | ({"$defs": dict(zip(names.values(), copies[1:], strict=True))} if names else {})

    def _target(self, reference: object) -> Schema | None:
        """None for a reference that is not a JSON Pointer into the tool's schema."""
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            return resolve_pointer(self.root, reference)
        return None

    def _branches(self, schemas: list[object]) -> list[Schema]:
        """The schemas, and all that they combine or refer to."""
        found: dict[int, Schema] = {}
        for schema in schemas:  # the loop also visits what it appends
            if isinstance(schema, Mapping) and id(schema) not in found:
                found[id(schema)] = schema
                schemas.append(self._target(schema.get("$ref")))
                for word in ("allOf", "anyOf", "oneOf"):
                    schemas += schema[word] if isinstance(schema.get(word), list) else ()
        return list(found.values())


def assertions(schema: Schema) -> set[str]:
    return _ASSERTIONS & schema.keys()


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _text(schema: Schema) -> Text | None:
    words, types = assertions(schema), set(_type_names(schema))
    if isinstance(values := _values(schema), list):
        choices = tuple(value for value in values if isinstance(value, str))
        is_simple = len(words - {"type"}) == 1 and all(isinstance(value, str | None) for value in values)
        if is_simple and choices and ("string" in types or "type" not in words):
            return Text(choices, nullable=None in values and ("null" in types or "type" not in words))
    elif types - {"null"} == {"string"} and words <= {"type", "minLength", "maxLength"}:
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        is_range = type(shortest) is int and (longest is None or (type(longest) is int and longest >= shortest))
        if is_range and shortest >= 0:
            return Text(None, shortest, longest, "null" in types)
    return None


def _values(schema: Schema) -> object:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _type_names(schema: Schema) -> list[str]:
    given = schema.get("type")
    return [name for name in (given if isinstance(given, list) else [given]) if isinstance(name, str)]


def _is_null(schema: Schema) -> bool:
    return assertions(schema) == {"type"} and schema["type"] == "null"


def _copy(schema: Schema) -> dict[str, Any]:
    """The copy gets new definitions, and an `$id` would keep its pointers from reaching them."""
    kept = {word: value for word, value in schema.items() if word not in ("$id", *DEFINITIONS)}
    copy: dict[str, Any] = json.loads(json.dumps(kept))
    return copy
