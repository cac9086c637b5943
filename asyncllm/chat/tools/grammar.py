"""One Lark grammar for all that an answer must obey: its thought, its calls, and the request's own constraint."""

import json
import re

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import ToolConfig
from asyncllm.chat.tools.formats import ARGS, CallFormat, ThoughtFormat
from asyncllm.chat.tools.parser import AnswerFormat
from asyncllm.structured.lark import as_rule
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams

_ANY = "/(?s:.*)/"
_NO_JSON_FIRST = r"/\s*([^\s{\[](?s:.*))?/"
_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)


def constrain(
    chat_format: ChatFormat,
    answer_format: AnswerFormat,
    tool_config: ToolConfig,
    constraint: StructuredOutputsParams | None,
) -> StructuredOutputsParams | None:
    """The request's `constraint`, extended to allow a thought and to enforce strict or forced tool calls."""
    or_calls = answer_format.json_or_calls
    if constraint and not or_calls and (tool_config.forced or tool_config.strict):
        message = "structured_outputs can't be combined with strict tools or a tool_choice that forces a call"
        raise VLLMValidationError(message, parameter="structured_outputs")
    grammar = _Grammar(chat_format)
    calls = answer_format.calls
    if calls and tool_config.forced:
        answer = grammar.calls(calls, tool_config)
    elif calls and constraint and or_calls:
        answer = f"{grammar.embed(constraint)} | {grammar.calls(calls, tool_config)}"
    elif calls and tool_config.strict:
        answer = grammar.text_or_calls(calls, tool_config)
    elif constraint and answer_format.thoughts:
        answer = grammar.embed(constraint)
    else:
        return constraint
    thought = grammar.thought(answer_format.thoughts, answer_format.thinking) if answer_format.thoughts else ""
    lark = "\n".join([f"start: {thought} answer", f"answer: {answer}", *grammar.rules])
    parameter = constraint._parameter if constraint and not tool_config.forced else "tools"
    return StructuredOutputsParams(grammar=lark, _parameter=parameter, _built_from=tuple(grammar.embedded))


class _Grammar:
    """Each method returns an expression, and adds the rules that it names."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._token = chat_format.token
        self.rules: list[str] = []
        self.embedded: list[StructuredOutputsParams] = []

    def embed(self, constraint: StructuredOutputsParams) -> str:
        self.embedded.append(constraint)
        return as_rule(constraint)

    def thought(self, thoughts: ThoughtFormat, opened: bool) -> str:
        rest = f'{self._text_through(thoughts.closer, "thought")} "\\n"? "\\n"?'
        return rest if opened else f"({self._marker(thoughts.opener)} {rest})?"

    def calls(self, call_format: CallFormat, tool_config: ToolConfig) -> str:
        opener = self._marker(call_format.opener)
        return f"{opener}{'?' if call_format.bare else ''} {self._after_opener(call_format, tool_config)}"

    def text_or_calls(self, call_format: CallFormat, tool_config: ToolConfig) -> str:
        after = self._after_opener(call_format, tool_config)
        if call_format.bare:
            self.rules.append(f"REPLY: {_without(call_format.opener)} & {_NO_JSON_FIRST}")
            return f"REPLY | {self._marker(call_format.opener)}? {after}"
        self.rules.append(f"REPLY: {_without(call_format.opener)}")
        return f"REPLY | {self._text_through(call_format.opener, 'preamble')} {after}"

    def _after_opener(self, call_format: CallFormat, tool_config: ToolConfig) -> str:
        calls, closer = [], self._marker(call_format.closer)
        for name, tool in tool_config.tools.items():
            schema = tool.schema if tool.strict or tool_config.forced else {"type": "object"}
            arguments = self.embed(StructuredOutputsParams(json=schema, _parameter="tools"))
            if call_format.name_first:
                calls.append(f"{json.dumps(name)} {self._marker(ARGS)} {arguments}")
            else:
                head = f'{call_format.padding}{{"name": "{name}", "{call_format.arguments_key}": '
                tail = f"{_literal('}' + call_format.padding)} {'' if call_format.listed else closer}"
                calls.append(f"{_literal(head)} {arguments} {tail}")
        self.rules.append(f"call: {' | '.join(calls)}")
        reopener = "" if call_format.listed or call_format.bare else self._marker(call_format.opener)
        some = f"call ({_literal(call_format.separator)} {reopener} call)*" if tool_config.parallel else "call"
        if not call_format.listed:
            return some
        space = '" "?' if call_format.opener else ""  # SentencePiece models put one after the opener
        return f'{space} "[" {some} "]" {closer}'

    def _text_through(self, marker: str, name: str) -> str:
        """Any text up to and including the first `marker`."""
        if self._token(marker) is None:
            self.rules.append(f"{name}[lazy]: {_ANY} {json.dumps(marker)}")
            return name
        # The text may not spell the marker with other tokens either, since the parser would take that for the marker.
        self.rules.append(f"{name.upper()}: {_without(marker)}")
        return f"{name.upper()} {self._marker(marker)}"

    def _marker(self, marker: str) -> str:
        if not marker:
            return ""
        return json.dumps(marker) if (token := self._token(marker)) is None else f"<[{token}]>"


def _without(marker: str) -> str:
    return f"{_ANY} & ~({_ANY} {json.dumps(marker)} {_ANY})"


def _literal(text: str) -> str:
    """Matches `text`, split into JSON's own lexemes.

    The lexer never backtracks, so one long literal would rule out a JSON reply that merely starts the same way.
    """
    return " ".join(map(json.dumps, _JSON_LEXEME.findall(text)))
