"""Translates each kind of constraint into Lark, llguidance's grammar syntax, and refuses those that are too large.

The result is only text, which the sandbox compiles later. This runs in the engine's own process, so the size limits
here are what bounds its time and memory. Tool calling also uses it, to put a tool's schema inside a larger grammar.
"""

import json
import re
from typing import Any

from asyncllm.structured.json_schema import tighten_schema
from asyncllm.structured.string_rules import literal
from asyncllm.text.tokenizer import check_text
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams, invalid

MAX_CHARACTERS = 2**18  # of a schema, regex, list of choices or grammar
MAX_DEPTH = 64  # of objects and arrays in a schema
# A mask's time is quadratic in the number of optional parts in a row. Counting them refuses such a grammar at
# once, and not in the middle of an answer.
MAX_OPTIONALS = 4096
# GBNF, llama.cpp's grammar syntax, is translated in Python, in a time that grows with the product of these two.
MAX_GBNF_CHARACTERS, MAX_GBNF_RULES = 2**15, 512

TOOL_LABEL = "$comment"  # the annotation by which a tool's schema says whose it is, for errors

_OPTIONAL = re.compile(r"[?*]|\{[0,]|\(\||\|\)")
# Tells a Lark grammar from a GBNF one.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)

# By default, JSON may have only one space at a time. A model whose preferred token is masked tends to produce
# whitespace instead, and would go on for as long as the grammar let it.
_WHITESPACE = "[ ]"
_BLANK = r"[ \t\n\r]|\\[ tnrs]|\\x(20|09|0[aAdD])"
# Matches a regex that can match nothing but JSON's whitespace.
_ONLY_BLANKS = re.compile(rf"({_BLANK}|\[({_BLANK})+\]|\(\?:|[()|?*+]|\{{[\d,]+\}})*+")


def check_schema(schema: object, parameter: str) -> dict[str, Any]:
    """Check the size and depth of a JSON Schema (a dict, or its text), and return a copy. Errors name `parameter`.

    Its keywords are not looked at.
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
    """The constraint as one Lark expression. It defines no names, so it can go into any rule of a larger grammar.

    For example, after free text: `f"start: /(?s:.*)/ </think> {as_rule(params)}"`.
    """
    parameter = params._parameter
    if params.regex is not None:
        return _regex(_check_size(params.regex, parameter), parameter)
    if params.choice is not None:
        _check_size("|".join(params.choice), parameter)
        # The choices become one regex, because llguidance allows a rule only 2,000 alternatives.
        return f"/({'|'.join(map(literal, params.choice))})/"
    if params.grammar is not None:
        return f"%lark {{\n{as_grammar(params)}\n}}"
    schema = check_schema({"type": "object"} if params.json is None else params.json, parameter)
    tighten_schema(schema, parameter, params.disable_additional_properties)
    schema["x-guidance"] = _whitespace_options(params)
    return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def as_grammar(params: StructuredOutputsParams) -> str:
    """The constraint as a whole Lark grammar."""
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

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would silently drop a lone backslash at the end
        raise invalid(parameter, "a regex that does not end in a lone backslash", regex)
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def _from_gbnf(grammar: str, parameter: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(grammar) > MAX_GBNF_CHARACTERS or grammar.count("::=") > MAX_GBNF_RULES:
        rule = f"Lark with a rule `start`, or GBNF of up to {MAX_GBNF_CHARACTERS} characters and {MAX_GBNF_RULES} rules"
        raise invalid(parameter, rule, grammar)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises plain `Exception`
        message = f"{parameter} has a grammar that is neither Lark with a rule `start` nor GBNF: {str(error)[:300]}"
        raise VLLMValidationError(message, parameter=parameter) from None


def _whitespace_options(params: StructuredOutputsParams) -> dict[str, Any]:
    pattern = _WHITESPACE if params.whitespace_pattern is None else params.whitespace_pattern
    if params.disable_any_whitespace or not pattern:
        return {"whitespace_flexible": False}
    if not _ONLY_BLANKS.fullmatch(_check_size(pattern, params._parameter)):
        raise invalid(params._parameter, "given a whitespace_pattern of spaces, tabs and line breaks", pattern)
    return {"whitespace_pattern": pattern.replace(r"\s", r"[ \t\n\r]")}  # \s also matches spaces that JSON forbids


def _check_size(text: str, parameter: str) -> str:
    if len(text) > MAX_CHARACTERS:
        message = f"{parameter} has {len(text)} characters, but at most {MAX_CHARACTERS} are allowed"
        raise VLLMValidationError(message, parameter=parameter)
    return check_text(parameter, text)


def _too_deep(parameter: str) -> VLLMValidationError:
    return VLLMValidationError(f"{parameter} has a schema nested more than {MAX_DEPTH} deep", parameter=parameter)
