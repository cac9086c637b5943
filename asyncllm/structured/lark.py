"""Every kind of constraint as a piece of llguidance's Lark, and the limits on what a request may send."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from asyncllm.structured.narrow import narrow
from asyncllm.text.tokenizer import check_text
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams, invalid

MAX_CHARACTERS = 2**18  # of a schema, regex, list of choices or grammar
MAX_DEPTH = 64  # of objects and arrays in a schema
# A run of optional parts costs its square in the step that reaches it, so it is refused before an answer starts.
MAX_OPTIONALS = 4096
# GBNF is translated in Python, in a time that grows with the product of these.
MAX_GBNF_CHARACTERS, MAX_GBNF_RULES = 2**15, 512

_OPTIONAL = re.compile(r"[?*]|\{[0,]|\(\||\|\)")
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)

# A model that wants a banned token draws whitespace instead, for as long as it may.
_WHITESPACE = "[ ]"
_BLANK = r"[ \t\n\r]|\\[ tnrs]|\\x(20|09|0[aAdD])"
_ONLY_BLANKS = re.compile(rf"({_BLANK}|\[({_BLANK})+\]|\(\?:|[()|?*+]|\{{[\d,]+\}})*+")

_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_USUAL_POINTER = re.compile(r"[\w.-]*|(/(\$defs|definitions|properties)/[^/%]+|/items)*")  # or an anchor's name


def check_schema(schema: object, parameter: str) -> dict[str, Any]:
    """A copy of a JSON Schema (a dict, or its text) that is within the limits; else an error that names `parameter`.

    Whether llguidance supports its keywords shows only when a grammar that holds it is compiled.
    """
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        _check_size(text, parameter)
        copy = json.loads(text)
        check_text(parameter, json.dumps(copy, ensure_ascii=False, allow_nan=False))
    except RecursionError:
        raise _too_deep(parameter) from None
    except VLLMValidationError:
        raise
    except (TypeError, ValueError) as error:
        raise VLLMValidationError(f"{parameter} has a schema that is not JSON: {error}", parameter=parameter) from None
    if not isinstance(copy, dict):
        raise invalid(parameter, "a JSON Schema that is an object", copy)
    level: list[Any] = [copy]
    for _ in range(MAX_DEPTH):
        inner = (value for node in level for value in (node.values() if isinstance(node, dict) else node))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise _too_deep(parameter)
    return copy


def as_rule(params: StructuredOutputsParams) -> str:
    """Any constraint as one Lark expression, which defines no name and so fits into the rule of a larger grammar.

    For example, after free text: `f"start: /(?s:.*)/ </think> {as_rule(params)}"`.
    """
    parameter = params._parameter
    if params.regex is not None:
        return _regex(_check_size(params.regex, parameter), parameter)
    if params.choice is not None:
        _check_size("|".join(params.choice), parameter)
        # One regex, because a rule may have only 2,000 alternatives.
        escaped = (re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", one) for one in params.choice)
        return f"/({'|'.join(escaped)})/"
    if params.grammar is not None:
        return f"%lark {{\n{as_grammar(params)}\n}}"
    schema = check_schema({"type": "object"} if params.json is None else params.json, parameter)
    for one in _reachable(schema, parameter):
        narrow(one, parameter)
        if params.disable_additional_properties and ("properties" in one or "patternProperties" in one):
            one.setdefault("additionalProperties", False)
    return "%json " + json.dumps(schema | {"x-guidance": _spacing(params)}, ensure_ascii=False, separators=(",", ":"))


def as_grammar(params: StructuredOutputsParams) -> str:
    """Any constraint as a whole Lark grammar."""
    parameter = params._parameter
    if params.grammar is None:
        lark = f"start: {as_rule(params)}"
    elif not _LARK.search(lark := _check_size(params.grammar, parameter)):
        lark = _from_gbnf(lark, parameter)
    if (count := len(_OPTIONAL.findall(lark))) > MAX_OPTIONALS:
        message = f"{parameter} has {count} optional parts, such as ? and *, but at most {MAX_OPTIONALS} are allowed"
        raise VLLMValidationError(message, parameter=parameter)
    return lark


def _regex(regex: str, parameter: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise invalid(parameter, "a regex that does not end in a lone backslash", regex)
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def _from_gbnf(grammar: str, parameter: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(grammar) > MAX_GBNF_CHARACTERS or grammar.count("::=") > MAX_GBNF_RULES:
        rule = f"Lark with a rule `start`, or GBNF of up to {MAX_GBNF_CHARACTERS} characters and {MAX_GBNF_RULES} rules"
        raise invalid(parameter, rule, grammar)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises nothing narrower
        message = f"{parameter} has a grammar that is neither Lark with a rule `start` nor GBNF: {str(error)[:300]}"
        raise VLLMValidationError(message, parameter=parameter) from None


def _spacing(params: StructuredOutputsParams) -> dict[str, Any]:
    pattern = _WHITESPACE if params.whitespace_pattern is None else params.whitespace_pattern
    if params.disable_any_whitespace or not pattern:
        return {"whitespace_flexible": False}
    if not _ONLY_BLANKS.fullmatch(_check_size(pattern, params._parameter)):
        raise invalid(params._parameter, "given a whitespace_pattern of spaces, tabs and line breaks", pattern)
    return {"whitespace_pattern": pattern.replace(r"\s", r"[ \t\n\r]")}  # JSON has no other whitespace


def _reachable(root: dict[str, Any], parameter: str) -> list[dict[str, Any]]:
    """Every schema that can shape the answer. A `$ref` may point anywhere, such as into OpenAPI's `components`."""
    found = list(_subschemas(root))
    seen, usual = set(map(id, found)), len(found)
    for one in found:  # it grows meanwhile
        if isinstance(ref := one.get("$ref"), str) and id(target := _point(root, ref)) not in seen:
            new = [inner for inner in _subschemas(target) if id(inner) not in seen]
            seen.update(map(id, new))
            found += new
    # An inner `$id` moves what pointers start from. That is harmless only while they lead to the usual places.
    if any(isinstance(one.get("$id"), str) for one in found[1:]):
        pointers = (one["$ref"].partition("#")[2] for one in found if isinstance(one.get("$ref"), str))
        if len(found) > usual or not all(map(_USUAL_POINTER.fullmatch, pointers)):
            raise VLLMValidationError(
                f"{parameter} has a schema with an inner $id, so each $ref must point into $defs or properties",
                parameter=parameter,
            )
    return found


def _point(root: object, ref: str) -> object:
    """What the JSON Pointer at the end of `ref` names; None if nothing."""
    for part in unquote(ref.partition("#")[2]).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(part)] if re.fullmatch(r"\+?[0-9]{1,9}", part) and int(part) < len(root) else None
        else:
            root = root.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else None


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """A schema, and all those in it."""
    if isinstance(schema, list):
        for one in schema:
            yield from _subschemas(one)
    elif isinstance(schema, dict):
        yield schema
        yield from _subschemas([schema[word] for word in _SUBSCHEMAS if word in schema])
        for word in _NAMED_SUBSCHEMAS:
            if isinstance(schema.get(word), dict):
                yield from _subschemas(list(schema[word].values()))


def _check_size(text: str, parameter: str) -> str:
    if len(text) > MAX_CHARACTERS:
        message = f"{parameter} has {len(text)} characters, but at most {MAX_CHARACTERS} are allowed"
        raise VLLMValidationError(message, parameter=parameter)
    return check_text(parameter, text)


def _too_deep(parameter: str) -> VLLMValidationError:
    return VLLMValidationError(f"{parameter} has a schema nested more than {MAX_DEPTH} deep", parameter=parameter)
