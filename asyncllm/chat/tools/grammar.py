"""One Lark grammar for all that an answer must obey: its thought, its calls, and the request's own constraint."""

from asyncllm.chat.tools.answer_format import AnswerFormat
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import ToolConfig
from asyncllm.chat.tools.markup import CallFormat
from asyncllm.chat.tools.rules.arguments import arguments_rule
from asyncllm.chat.tools.rules.builder import ANY, Rules, quoted, without
from asyncllm.chat.tools.writer import write_calls
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams

_BREAKS = r"/\n{0,2}/"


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
    grammar = _Grammar(chat_format, answer_format)
    calls = answer_format.calls
    if calls and tool_config.forced:
        answer = grammar.calls(calls)
    elif calls and constraint and or_calls:
        answer = f"{grammar.reply(constraint)} | {grammar.calls(calls)}"
    elif calls and tool_config.strict:
        answer = grammar.text_or_calls(calls)
    elif constraint and answer_format.thoughts:
        answer = grammar.reply(constraint)
    else:
        return constraint
    return grammar.finish(answer, constraint._parameter if constraint and not tool_config.forced else "tools")


def forbid_calls(chat_format: ChatFormat, answer_format: AnswerFormat, calls: CallFormat) -> StructuredOutputsParams:
    """For a format whose calls no ban on one token can prevent.

    The text can't even start as a call does: a model that has begun one goes on with it, misspelt if need be.
    """
    grammar = _Grammar(chat_format, answer_format)
    return grammar.finish(grammar.text(calls, write_calls(calls, [("f", {})])[0]), "tool_choice")


class _Grammar:
    """Each method returns an expression, and adds the rules that it names."""

    def __init__(self, chat_format: ChatFormat, answer_format: AnswerFormat) -> None:
        self._rules = Rules(chat_format.token)
        self._format, self._channels = answer_format, answer_format.channels
        self._reply_start = self._rules.markup(self._channels.header(self._channels.reply)) if self._channels else ""

    def finish(self, answer: str, parameter: str) -> StructuredOutputsParams:
        lark = "\n".join([f"start: {self._thought()} answer", f"answer: {answer}", *self._rules.lines])
        return StructuredOutputsParams(grammar=lark, _parameter=parameter, _built_from=tuple(self._rules.embedded))

    def reply(self, constraint: StructuredOutputsParams) -> str:
        return f"{self._reply_start} {self._rules.embed(constraint)}"

    def text(self, calls: CallFormat, not_first: str = "") -> str:
        """A reply that has no call, and whose first character is none of `not_first`."""
        if self._channels:
            return f"{self._reply_start} {self._rules.lexeme(f'{ANY} & {without(self._channels.end)}')}"
        excluded = "".join(f"\\x{ord(character):02x}" for character in not_first)
        text = self._no_thought(rf"/\s*([^\s{excluded}](?s:.*))?/" if not_first else ANY)
        return self._rules.lexeme(f"{text} & {without(calls.opener)}")

    def calls(self, calls: CallFormat) -> str:
        rules, inner = self._rules, self._inner(calls)
        opener = rules.markup(calls.opener) if self._channels else rules.text_through(calls.opener, "")
        marked = f"{opener} {self._after_opener(calls, inner)}"
        return f"{marked} | {inner}" if calls.bare else marked

    def text_or_calls(self, calls: CallFormat) -> str:
        rules = self._rules
        if channels := self._channels:
            aside = rules.text_through(channels.end + channels.start, unless=channels.end)
            preamble = f"{rules.markup(channels.header(channels.preamble))} {aside}"
            return f"{self.text(calls)} | ({preamble})? {self.calls(calls)}"
        if calls.bare:
            inner = self._inner(calls)
            marked = f"{rules.text_through(calls.opener, _BREAKS)} {self._after_opener(calls, inner)}"
            return f"{self.text(calls, '{[')} | {marked} | {rules.lexeme(_BREAKS)} {inner}"
        rest = self._after_opener(calls, self._inner(calls))
        return f"{self.text(calls)} | {rules.text_through(calls.opener, self._no_thought(ANY))} {rest}"

    def _no_thought(self, text: str) -> str:
        """Without this, the lexer would take a thought whose markers are plain text for the start of the reply."""
        thoughts = self._format.thoughts
        return f"{text} & ~({_BREAKS} {quoted(thoughts.opener)} {ANY})" if thoughts else text

    def _thought(self) -> str:
        rules, thoughts = self._rules, self._format.thoughts
        if not thoughts:
            return ""
        if self._channels:
            start, rest = rules.markup(thoughts.opener), rules.text_through(thoughts.closer, unless=self._channels.end)
        else:
            start = rules.text_through(thoughts.opener, _BREAKS)
            rest = f'{rules.text_through(thoughts.closer)} "\\n"? "\\n"?'
        return rest if self._format.thinking else f"({start} {rest})?"

    def _after_opener(self, calls: CallFormat, inner: str) -> str:
        markup = self._rules.markup
        space = '" "?' if calls.group.startswith("[") else ""  # SentencePiece models put one after the opener
        closed = f"{space} {inner} {markup(calls.closer)}"
        if calls.group or not self._allows_more(calls):
            return closed
        return f"{closed} ({markup(calls.separator)} {markup(calls.opener)} {closed})*"

    def _inner(self, calls: CallFormat) -> str:
        """What is between an opener and its closer."""
        rules, (start, end) = self._rules, calls.group_parts
        call = rules.rule(" | ".join(self._call(calls, name) for name in self._format.tools))
        more = f"({rules.markup(calls.separator)} {call})*" if calls.group and self._allows_more(calls) else ""
        return rules.rule(f"{rules.markup(start)} {call} {more} {rules.markup(end)}")

    def _call(self, calls: CallFormat, name: str) -> str:
        markup, (head, middle, tail), tool = self._rules.markup, calls.parts, self._format.tools[name]
        named = markup(head + name + middle) if calls.is_object else f"{markup(head)} {quoted(name)} {markup(middle)}"
        arguments = arguments_rule(self._rules, calls.arguments, name, tool.schema if tool.strict else None)
        return f"{named} {arguments} {markup(tail)}"

    def _allows_more(self, calls: CallFormat) -> bool:
        return self._format.parallel and not (calls.stop and calls.stop in calls.separator)
