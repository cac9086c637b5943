"""One Lark grammar for all that an answer must obey: its thought, its calls, and the request's own constraint."""

import json
import re

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import ToolConfig
from asyncllm.chat.tools.formats import ARGS, CallFormat, ThoughtFormat
from asyncllm.chat.tools.parser import Expected
from asyncllm.structured.lark import as_rule
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams

_ANY = "/(?s:.*)/"
_NO_JSON_FIRST = r"/\s*([^\s{\[](?s:.*))?/"
_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)


def constrain(
    dialect: ChatFormat, expected: Expected, offer: ToolConfig, asked: StructuredOutputsParams | None
) -> StructuredOutputsParams | None:
    """What the engine must enforce. With `json_or_calls`, `asked` shapes only an answer that calls nothing."""
    or_calls = expected.json_or_calls
    if asked and not or_calls and (offer.forced or offer.strict):
        message = "structured_outputs can't be combined with strict tools or a tool_choice that forces a call"
        raise VLLMValidationError(message, parameter="structured_outputs")
    grammar = _Grammar(dialect)
    calls = expected.calls
    if calls and offer.forced:
        answer = grammar.calls(calls, offer)
    elif calls and asked and or_calls:
        answer = f"{grammar.embed(asked)} | {grammar.calls(calls, offer)}"
    elif calls and offer.strict:
        answer = grammar.text_or_calls(calls, offer)
    elif asked and expected.thoughts:
        answer = grammar.embed(asked)
    else:
        return asked
    thought = grammar.thought(expected.thoughts, expected.thinking) if expected.thoughts else ""
    lark = "\n".join([f"start: {thought} answer", f"answer: {answer}", *grammar.rules])
    parameter = asked._parameter if asked and not offer.forced else "tools"
    return StructuredOutputsParams(grammar=lark, _parameter=parameter, _built_from=tuple(grammar.embedded))


class _Grammar:
    """Each method returns an expression, and adds the rules that it names."""

    def __init__(self, dialect: ChatFormat) -> None:
        self._token = dialect.token
        self.rules: list[str] = []
        self.embedded: list[StructuredOutputsParams] = []

    def embed(self, constraint: StructuredOutputsParams) -> str:
        self.embedded.append(constraint)
        return as_rule(constraint)

    def thought(self, thoughts: ThoughtFormat, opened: bool) -> str:
        rest = f'{self._text_through(thoughts.closer, "thought")} "\\n"? "\\n"?'
        return rest if opened else f"({self._marker(thoughts.opener)} {rest})?"

    def calls(self, form: CallFormat, offer: ToolConfig) -> str:
        opener = self._marker(form.opener)
        return f"{opener}{'?' if opener and form.bare else ''} {self._after_opener(form, offer)}"

    def text_or_calls(self, form: CallFormat, offer: ToolConfig) -> str:
        after = self._after_opener(form, offer)
        if form.bare:
            if not form.opener:
                self.rules.append(f"REPLY: {_NO_JSON_FIRST}")
                return f"REPLY | {after}"
            self.rules.append(f"REPLY: {_without(form.opener)} & {_NO_JSON_FIRST}")
            return f"REPLY | {self._marker(form.opener)}? {after}"
        self.rules.append(f"REPLY: {_without(form.opener)}")
        return f"REPLY | {self._text_through(form.opener, 'preamble')} {after}"

    def _after_opener(self, form: CallFormat, offer: ToolConfig) -> str:
        calls = []
        for name, tool in offer.tools.items():
            schema = tool.schema if tool.strict or offer.forced else {"type": "object"}
            arguments = self.embed(StructuredOutputsParams(json=schema, _parameter="tools"))
            if form.name_first:
                calls.append(f"{json.dumps(name)} {self._marker(ARGS)} {arguments}")
            else:
                head = f'{form.padding}{{"name": "{name}", "{form.arguments_key}": '
                calls.append(f"{_literal(head)} {arguments} {_literal('}' + form.padding)} {self._marker(form.closer)}")
        self.rules.append(f"call: {' | '.join(calls)}")
        reopener = "" if form.listed or form.bare else self._marker(form.opener)
        some = f"call ({_literal(form.separator)} {reopener} call)*" if offer.parallel else "call"
        if not form.listed:
            return some
        space = '" "?' if form.opener else ""  # SentencePiece models put one after the opener
        return f'{space} "[" {some} "]"'

    def _text_through(self, marker: str, name: str) -> str:
        """Free text, up to the first `marker` and with it."""
        if self._token(marker) is None:
            self.rules.append(f"{name}[lazy]: {_ANY} {json.dumps(marker)}")
            return name
        # The marker is kept out even when spelled with other tokens, which the parser could not tell apart.
        self.rules.append(f"{name.upper()}: {_without(marker)}")
        return f"{name.upper()} {self._marker(marker)}"

    def _marker(self, marker: str) -> str:
        if not marker:
            return ""
        return json.dumps(marker) if (token := self._token(marker)) is None else f"<[{token}]>"


def _without(marker: str) -> str:
    return f"{_ANY} & ~({_ANY} {json.dumps(marker)} {_ANY})"


def _literal(text: str) -> str:
    """In JSON's own lexemes: the lexer never goes back, so a longer one would shut out JSON that starts alike."""
    return " ".join(map(json.dumps, _JSON_LEXEME.findall(text)))
