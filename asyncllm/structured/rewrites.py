"""Rewrites the keywords that llguidance lacks, but Zod and pydantic write for ordinary types, into ones that it has.

A rewrite never lets more values through. If a keyword has no rewrite, the error says where it is and what would work.
"""

import json
from collections.abc import Mapping
from itertools import chain, permutations
from typing import Any

from asyncllm.structured import string_rules
from asyncllm.structured.subschemas import DEFINITIONS, Schema, children, resolve_pointer, subschemas
from asyncllm.types.errors import VLLMValidationError

# uniqueItems is enforced by listing every array that it allows. This is enough for a set of five short values.
MAX_LISTED_CHARACTERS = 2**15  # in one schema
# A definition is read again for each `$ref` to it. This bounds the keywords and list entries that are read in all.
_MAX_READS = 2**18

_ANNOTATIONS = {"$comment", "default", "deprecated", "description", "examples", "title"}
# zod-to-json-schema refers to this in place of `{}`, when it writes for OpenAI.
_ZOD_ANYTHING = {"$ref": "#/definitions/OpenAiAnyType"}


class _NoRewriteError(Exception):
    """Its arguments are the keyword, and the case in which it can be enforced."""


def rewrite_schema(root: Schema, parameter: str) -> None:
    """Changes `root` in place. Definitions that nothing refers to are left alone, as llguidance never reads them."""
    rewriter = _Rewriter(root)
    found, seen = [(root, "")], {id(root)}
    for schema, name in found:  # the loop also visits what it appends
        try:
            rewriter.rewrite(schema)
        except _NoRewriteError as error:
            keyword, rule = error.args
            place = f" in the property {name!r:.80}" if name else ""
            message = f"{parameter} has a schema with {keyword}{place}, which can be enforced only {rule}"
            raise VLLMValidationError(message, parameter=parameter) from None
        inner = [(child, own or name) for word, own, child in children(schema) if word not in DEFINITIONS]
        for child, child_name in (*inner, (rewriter.target(schema), name)):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append((child, child_name))


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        # Below an inner `$id`, a pointer starts from there, so we can't be sure what it points to.
        self._follows_refs = not any(isinstance(one.get("$id"), str) for one in subschemas(root) if one is not root)
        self._room, self._reads = MAX_LISTED_CHARACTERS, 0

    def target(self, schema: Schema) -> Schema | None:
        """What the schema's `$ref` points to, if that is certain."""
        ref = schema.get("$ref")
        is_pointer = self._follows_refs and isinstance(ref, str) and ref.startswith("#/")
        return resolve_pointer(self._root, str(ref)) if is_pointer else None

    def rewrite(self, schema: Schema) -> None:
        # llguidance skips a property or an alternative that can have no value, but not if a `$ref` leads to it.
        if allows_nothing(schema) or allows_nothing(self.target(schema) or {}):
            for word in ("not", "$ref"):
                schema.pop(word, None)
            schema["enum"] = []
        if "not" in schema and schema.pop("not") is not False:
            raise _NoRewriteError("not", 'as "not": {}')
        if "propertyNames" in schema:
            self._rewrite_names(schema)
        if schema.pop("uniqueItems", False) and _may_be(schema, "array"):
            self._list_sets(schema)
        if _may_be(schema, "string"):
            _rewrite_string(schema)
        self._require_discriminator(schema)

    def _keywords(self, schema: object) -> Schema | None:
        """The keywords that constrain a value. A schema that is only a `$ref` has those of its target."""
        if not isinstance(schema, dict):
            return {} if schema is True else None
        if schema.keys() - _ANNOTATIONS == {"$ref"} and (target := self.target(schema)) is not None:
            schema = target
            self._reads += sum(len(value) if isinstance(value, list) else 1 for value in schema.values())
            if self._reads > _MAX_READS:
                raise _NoRewriteError("$ref", "if fewer refer to large definitions")
        return {word: value for word, value in schema.items() if word not in _ANNOTATIONS}

    def _rewrite_names(self, schema: Schema) -> None:
        rules = self._keywords(schema.pop("propertyNames"))
        if rules is not None and rules.get("type") == "string":
            del rules["type"]
        if rules == {} or not _may_be(schema, "object"):
            return
        pattern = _name_pattern(rules or {})
        if pattern is None or schema.get("properties") or schema.get("patternProperties"):
            rule = "as one enum of strings, pattern, format or range of lengths, in an object that lists no properties"
            raise _NoRewriteError("propertyNames", rule)
        self._spend(len(pattern), _NoRewriteError("propertyNames", "for fewer or shorter names"))
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False

    def _list_sets(self, schema: Schema) -> None:
        most = schema.get("maxItems")
        if most in (0, 1):
            return
        refusal = _NoRewriteError("uniqueItems", "for items from a short enum: use a list, and drop repeats afterwards")
        values = _finite_values(self._keywords(schema.get("items")) or {})
        if values is None or schema.get("type") != "array" or "prefixItems" in schema:
            raise refusal
        longest = min(len(values), most) if isinstance(most, int) else len(values)
        arrays = []
        for array in chain.from_iterable(permutations(values, length) for length in range(longest + 1)):
            self._spend(len(json.dumps(array)), refusal)
            arrays.append(list(array))
        _require(schema, "enum", arrays)

    def _require_discriminator(self, schema: Schema) -> None:
        """pydantic leaves a union's tag out of `required` if it has a default, though its validator needs the tag.

        Without the tag one object could match two members, and llguidance refuses such a `oneOf`.
        """
        match schema:
            case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(members)}:
                for member in members:
                    required = (self._keywords(member) or {}).get("required", [])
                    if isinstance(member, dict) and isinstance(required, list) and tag not in required:
                        self._spend(len(tag), _NoRewriteError("discriminator", "for a shorter name"))
                        _require(member, "required", [tag])

    def _spend(self, characters: int, refusal: _NoRewriteError) -> None:
        self._room -= characters
        if self._room < 0:
            raise refusal


def allows_nothing(schema: Mapping[str, Any]) -> bool:
    return schema.get("not") in ({}, True, _ZOD_ANYTHING) or schema.get("enum") == []


def _may_be(schema: Schema, kind: str) -> bool:
    types = schema.get("type", kind)
    return kind in (types if isinstance(types, list) else [types])


def _require(schema: Schema, keyword: str, value: object) -> None:
    """Add a constraint, and keep the one that the schema may already have under the same keyword."""
    if keyword not in schema:
        schema[keyword] = value
    elif isinstance(others := schema.setdefault("allOf", []), list):
        others.append({keyword: value})
    else:
        raise _NoRewriteError("allOf", "as a list")


def _finite_values(rules: Schema) -> list[Any] | None:
    """The distinct values that an enum or a boolean can have. None for any other schema."""
    values = rules.get("enum", [False, True] if rules.get("type") == "boolean" else None)
    if "const" in rules:
        values = [rules["const"]]
    if not isinstance(values, list) or any(isinstance(value, dict | list) for value in values):
        return None
    return list({(isinstance(value, bool), value): value for value in values}.values())  # in JSON, true is not 1


def _name_pattern(rules: Schema) -> str | None:
    """One regex for the names that a `propertyNames` allows."""
    if rules.keys() in ({"enum"}, {"const"}):
        names = _finite_values(rules)
        if names and all(isinstance(name, str) for name in names):
            return f"^({'|'.join(map(string_rules.literal, names))})$"
    elif rules.keys() == {"pattern"} and isinstance(pattern := rules["pattern"], str):
        return pattern if string_rules.without_look_around(pattern) == [pattern] else None
    elif rules.keys() == {"format"}:
        return string_rules.NAME_FORMAT_PATTERNS.get(str(rules["format"]))
    elif rules and rules.keys() <= {"minLength", "maxLength"} and all(type(one) is int for one in rules.values()):
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _rewrite_string(schema: Schema) -> None:
    name, pattern = schema.get("format"), schema.get("pattern")
    if name == "duration" and pattern == string_rules.ZOD_DURATION:
        del schema["pattern"]
    elif isinstance(pattern, str):
        if (patterns := string_rules.without_look_around(pattern)) is None:
            raise _NoRewriteError(f"the pattern {pattern!r:.120}", r"without its look-around or \b")
        schema["pattern"] = patterns.pop()
        for one in patterns:
            _require(schema, "pattern", one)
    if not isinstance(name, str) or name in string_rules.LLGUIDANCE_FORMATS:
        return
    # Zod gives each of its checks a format of its own making, and says what the check is in a pattern beside it.
    has_pattern = "pattern" in schema or any(word == "allOf" and "pattern" in one for word, _, one in children(schema))
    is_spelt_out = has_pattern and name not in string_rules.OTHER_STANDARD_FORMATS
    if name == "ipvanyaddress":
        _require(schema, "anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])
    elif name in string_rules.FORMAT_PATTERNS and not (name == "base64url" and has_pattern):  # Zod's has no padding
        _require(schema, "pattern", string_rules.FORMAT_PATTERNS[name])
    elif name not in string_rules.FREE_FORMATS and not is_spelt_out:
        raise _NoRewriteError(f"the format {name!r:.80}", "as a pattern")
    del schema["format"]
