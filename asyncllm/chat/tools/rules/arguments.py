"""The rules that hold a call's arguments to the tool's schema, in the format's own notation.

Where that notation can't express a part of the schema, such as a string's pattern, the value is written in JSON. The
parser reads that too, so the schema always holds.
"""

from collections.abc import Callable

from asyncllm.chat.tools.markup import Literals, Tags
from asyncllm.chat.tools.parameters import ANY_VALUE, Members, Parameters, Schema, Text, assertions
from asyncllm.chat.tools.rules.builder import ANY, Rules, quoted
from asyncllm.chat.tools.writer import BARE_KEY, write_key
from asyncllm.structured.lark import TOOL_LABEL
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams

_MAX_DEPTH = 16  # deeper values are written in JSON
_EACH_TYPE: Schema = {"anyOf": [{"type": one} for one in ("string", "object", "array", ["number", "boolean", "null"])]}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


def arguments_rule(rules: Rules, syntax: Tags | Literals | None, name: str, schema: Schema | None) -> str:
    """Without a schema, any arguments are allowed."""
    parameters = Parameters(schema or {"type": "object"})
    if syntax is None:
        return rules.embed(StructuredOutputsParams(json=dict(parameters.root), _parameter="tools"))
    if words := parameters.beyond_members(parameters.root):
        raise _refusal(name, f"{min(words)} at the top of its parameters")
    if parameters.has_unclear_references():
        raise _refusal(name, "an inner $id together with $ref")
    members = parameters.members(parameters.root)
    if isinstance(syntax, Literals):
        return _LiteralRules(rules, parameters, syntax).members(members, 0)
    for member in members.listed:
        if {syntax.parts[1][0], "\n"} & set(member.key):
            raise _refusal(name, f"the parameter {member.key!r:.64}")
    return _TagRules(rules, parameters, syntax, is_enforced=schema is not None).members(members)


class _TagRules:
    def __init__(self, rules: Rules, parameters: Parameters, tags: Tags, is_enforced: bool) -> None:
        self._rules, self._parameters, self._tags, self._is_enforced = rules, parameters, tags, is_enforced

    def members(self, members: Members) -> str:
        before = self._rules.markup(self._tags.parts[0])
        return _sequence(self._rules, members, str, lambda key, schema: f"{before} {key} ({self._value(schema)})", "")

    def _value(self, schema: object) -> str:
        """All that follows the key."""
        rules, tags = self._rules, self._tags
        text_start, json_start = (rules.markup(word.join(tags.parts[1:-1])) for word in ("true", "false"))
        text = self._parameters.text(schema) if self._is_enforced else Text()
        end, ways = tags.parts[-1], []
        if text:
            ways.append(f"{text_start} {_text_through(rules, text, end)}")
        if not text or (tags.states_type and not self._is_enforced):
            value = _json(rules, self._parameters, schema, tags.python_words)
            ways.append(f"{json_start} ({value}) {rules.markup(end)}")
        elif text.nullable:
            ways.append(f"{json_start} {_text_through(rules, Text(('null',)), end)}")
        return " | ".join(ways)


class _LiteralRules:
    def __init__(self, rules: Rules, parameters: Parameters, literals: Literals) -> None:
        self._rules, self._parameters, self._literals = rules, parameters, literals
        self._names: dict[int, str] = {}  # of the schemas that have a rule, so that one can contain itself

    def members(self, members: Members, depth: int) -> str:
        markup, literals = self._rules.markup, self._literals
        if literals.quote:
            members.listed.sort(key=lambda member: member.key.lower())

        def member(key: str, schema: object) -> str:
            return f"{key} {markup(literals.assign)} {self._value(schema, depth + 1)}"

        inner = _sequence(self._rules, members, write_key, member, markup(literals.separator))
        return f"{markup(literals.opener)} {inner} {markup(literals.closer)}"

    def _value(self, given: object, depth: int) -> str:
        rules, schema = self._rules, self._parameters.resolved(given)
        if not self._literals.quote or depth > _MAX_DEPTH:
            return f"({_json(rules, self._parameters, given, self._literals.python_words)})"
        schema = schema if assertions(schema) else _EACH_TYPE
        if "not" in schema:
            return _json(rules, self._parameters, schema, False)
        if id(schema) not in self._names:
            self._names[id(schema)] = name = rules.new_name()
            rules.define(name, self._notation(schema, depth))
        return self._names[id(schema)]

    def _notation(self, schema: Schema, depth: int) -> str:
        rules, parameters, words, quote = self._rules, self._parameters, assertions(schema), self._literals.quote
        if (text := parameters.text(schema)) and not any(quote in choice for choice in text.choices or ()):
            return f"{rules.markup(quote)} {_text_through(rules, text, quote)}" + ' | "null"' * text.nullable
        if not parameters.beyond_members(schema):
            return self.members(parameters.members(schema), depth)
        options = schema["anyOf"] if words == {"anyOf"} and isinstance(schema["anyOf"], list) else []
        if possible := list(filter(parameters.is_possible, options)):
            return " | ".join(self._value(one, depth + 1) for one in possible)
        items, least = schema.get("items", ANY_VALUE), schema.get("minItems", 0)
        is_list = schema.get("type") == "array" and words <= {"type", "items", "minItems"}
        if is_list and isinstance(items, dict) and parameters.is_possible(items) and least in (0, 1):
            item = self._value(items, depth + 1)
            return f'"[" ({item} ({rules.markup(self._literals.separator)} {item})*){"" if least else "?"} "]"'
        return _json(rules, parameters, schema, False)


def _sequence(
    rules: Rules, members: Members, spell: Callable[[str], str], member: Callable[[str, object], str], separator: str
) -> str:
    """The listed members in their order, and then any others. `member` takes an expression for the key."""
    opening = following = ""  # what may come from here on: before any member has been written, and after one has
    if members.others is not False:
        unlisted = "".join(f" & ~{quoted(one.key)}" for one in members.listed)
        other = rules.rule(member(rules.lexeme(f"/{BARE_KEY}/{unlisted}"), members.others))
        following = rules.rule(f"({separator} {other})*")
        opening = rules.rule(f"({other} {following})?")
    for key, schema, required in reversed(members.listed):
        onwards = rules.rule(f"{member(quoted(spell(key)), schema)} {following}")
        if required:
            opening, following = onwards, f"{separator} {onwards}"
        else:
            opening = rules.rule(f"{onwards} | {opening or quoted('')}")
            following = rules.rule(f"{separator} {onwards} | {following or quoted('')}")
    return opening


def _text_through(rules: Rules, text: Text, end: str) -> str:
    if text.choices:
        return rules.text_through(end, f"({' | '.join(map(quoted, text.choices))})")
    if text.shortest or text.longest is not None:
        return rules.text_through(end, f"/(?s:.{{{text.shortest},{'' if text.longest is None else text.longest}}})/")
    return rules.text_through(end, ANY)


def _json(rules: Rules, parameters: Parameters, schema: object, python_words: bool) -> str:
    label = {TOOL_LABEL: parameters.root[TOOL_LABEL]} if TOOL_LABEL in parameters.root else {}
    constraint = StructuredOutputsParams(json=parameters.standalone(schema) | label, _parameter="tools")
    ways = [rules.rule(rules.embed(constraint))]
    if python_words and assertions(resolved := parameters.resolved(schema)) <= {"type"}:
        types = resolved.get("type", [*_PYTHON_WORDS])
        for name, words in _PYTHON_WORDS.items():
            ways += map(quoted, words) if name == types or (isinstance(types, list) and name in types) else ()
    return " | ".join(ways)


def _refusal(name: str, what: str) -> VLLMValidationError:
    message = f"function {name!r} has {what}, which can't be enforced in this model's format for calls"
    return VLLMValidationError(f"{message}. Leave it out, or use tool_choice auto without strict", parameter="tools")
