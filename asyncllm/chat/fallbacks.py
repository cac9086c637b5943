"""Rewrites of a conversation that keep its meaning, for a template that drops or refuses a part of it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile, zip_longest

from asyncllm.chat.conversation import SYSTEM_ROLES, ChatMessage, Conversation, Json
from asyncllm.chat.tools.writer import write_calls
from asyncllm.text.chat_template import REASONING_KEYS

Fallback = Callable[[Conversation], Conversation]

# Small models are sensitive to this wording. If the tools come first, they call one whatever the question; and without
# the line after the results, they repeat the call. tests/clients/test_described_tools.py tries it on real weights.
_TOOLS = (
    "Answer the user in plain text, from your own knowledge. "
    "Only if the question is about what one of the tools below does, call it instead, like this:\n"
    "{example}\n\nTools:\n<tools>{tools}</tools>"
)
_AFTER_RESULTS = "Do not repeat this call. Answer in plain text if you can."
_NO_CALLS = "You can't call a tool now, so answer in plain text."


def developer_as_system(chat: Conversation) -> Conversation:
    return _with(chat, (replace(one, role="system") if one.role == "developer" else one for one in chat.messages))


def describe_tools(chat: Conversation) -> Conversation:
    """The system message is the same at each step of an agent's loop, so that each prompt extends the last one."""
    if not chat.tools:
        return chat
    example = write_calls(chat.call_format, [("tool_name", {"parameter": "value"})])
    tools = json.dumps([_described(tool) for tool in chat.tools], ensure_ascii=False)
    first, *others = chat.messages
    if first.role not in SYSTEM_ROLES:
        first, others = ChatMessage("system"), chat.messages
    messages = [_followed_by(first, _TOOLS.format(example=example, tools=tools)), *others]
    chat = replace(chat, messages=messages, tools=[])
    if not chat.has_tool_turns:
        chat = results_as_user(_with(chat, _with_reminders(messages)))
    if not chat.may_call:
        last = max((at for at, one in enumerate(chat.messages) if one.role in ("user", "tool")), default=0)
        chat = _with(
            chat, (_followed_by(one, _NO_CALLS) if at == last else one for at, one in enumerate(chat.messages))
        )
    return chat


def names_in_text(chat: Conversation) -> Conversation:
    def named(message: ChatMessage) -> ChatMessage:
        return replace(message, name=None, texts=(f"{message.name}: {_text(message)}",))

    pairs = zip(chat.messages, chat.names_matter(), strict=True)
    return _with(chat, (named(one) if by_name else one for one, by_name in pairs))


def join_parts(chat: Conversation) -> Conversation:
    return _with(chat, (replace(one, texts=(_text(one),)) if len(one.texts) > 1 else one for one in chat.messages))


def merge_neighbours(chat: Conversation) -> Conversation:
    """Merges consecutive messages of one role, for a template that wants the roles to alternate."""
    return _with(chat, (_merged(run) for run in _runs(chat.messages)))


def later_system_as_user(chat: Conversation) -> Conversation:
    """A later system message stays in its place. Moving it to the top would change the prompt's cached prefix."""
    return _system_as_user(chat, _opening_instructions(chat))


def system_as_user(chat: Conversation) -> Conversation:
    return _system_as_user(chat, 0)


def user_speaks_first(chat: Conversation) -> Conversation:
    start = _opening_instructions(chat)
    if [one.role for one in chat.messages[start : start + 1]] == ["user"]:
        return chat
    return _with(chat, [*chat.messages[:start], ChatMessage("user", ("",)), *chat.messages[start:]])


def arguments_as_text(chat: Conversation) -> Conversation:
    return replace(chat, arguments_as_text=any(one.calls for one in chat.messages))


def text_before_calls(chat: Conversation) -> Conversation:
    def split(message: ChatMessage) -> list[ChatMessage]:
        if not (message.calls and any(message.texts)):
            return [message]
        return [ChatMessage(message.role, message.texts, message.name), replace(message, texts=())]

    return _with(chat, (one for message in chat.messages for one in split(message)))


def one_call_a_message(chat: Conversation) -> Conversation:
    """Each call is followed by its result, since a template that allows one call pairs a result with the latest."""
    turns: list[list[ChatMessage]] = []
    by_call: dict[str | None, list[ChatMessage]] = {}
    for message in chat.messages:
        if message.role == "tool" and message.call_id and message.call_id in by_call:
            by_call.pop(message.call_id).append(message)
        elif len(message.calls) > 1:
            first, *others = message.calls
            split = [[replace(message, calls=(first,))], *([ChatMessage(message.role, calls=(one,))] for one in others)]
            turns += split
            by_call = {call.id: turn for call, turn in zip(message.calls, split, strict=True)}
        else:
            turns.append([message])
            by_call = {}
    return _with(chat, (message for turn in turns for message in turn))


def results_as_user(chat: Conversation) -> Conversation:
    def told(result: ChatMessage) -> ChatMessage:
        return ChatMessage(
            "user", (f"Result of {result.call_name or 'the tool'}:\n{_text(result)}",), calls=result.calls
        )

    return _merged_if_changed(chat, (told(one) if one.role == "tool" else one for one in chat.messages))


def calls_as_text(chat: Conversation) -> Conversation:
    def written(message: ChatMessage) -> ChatMessage:
        calls = write_calls(chat.call_format, [(call.name, call.arguments) for call in message.calls])
        return _followed_by(replace(message, calls=()), calls, "\n")

    return _merged_if_changed(chat, (written(one) if one.calls else one for one in chat.messages))


# They are tried in this order. Among those that solve the same problem, the one that changes least comes first.
FALLBACKS: tuple[Fallback, ...] = (
    describe_tools,
    names_in_text,
    join_parts,
    merge_neighbours,
    later_system_as_user,
    system_as_user,
    user_speaks_first,
    text_before_calls,
    one_call_a_message,
    results_as_user,
    arguments_as_text,  # late, because it makes many other templates raise
    calls_as_text,
)


def _with(chat: Conversation, messages: Iterable[ChatMessage]) -> Conversation:
    return replace(chat, messages=list(messages))


def _described(tool: Json) -> Json:
    """Pydantic's schemas start with "properties", which a small model then copies into its arguments."""
    match function := tool.get("function", tool):
        case {"parameters": {"type": kind} as parameters}:
            return {**function, "parameters": {"type": kind, **parameters}}
    return function if isinstance(function, dict) else tool


def _with_reminders(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    for message, following in zip_longest(messages, messages[1:]):
        is_last_result = message.role == "tool" and (following is None or following.role != "tool")
        yield _followed_by(message, _AFTER_RESULTS) if is_last_result else message


def _runs(messages: Iterable[ChatMessage]) -> Iterator[list[ChatMessage]]:
    """Groups the consecutive messages that could be merged."""

    def side(message: ChatMessage) -> str | None:
        role = "system" if message.role in SYSTEM_ROLES else message.role
        return role if role in ("system", "user", "assistant") and not message.calls else None

    for role, group in groupby(messages, side):
        run = list(group)
        yield from [run] if role else ([one] for one in run)


def _merged_if_changed(chat: Conversation, messages: Iterator[ChatMessage]) -> Conversation:
    """Merges each new message with its neighbours. The others stay apart, as they are in the cached earlier prompts."""
    old = set(map(id, chat.messages))
    return _with(
        chat, (one for run in _runs(messages) for one in (run if old.issuperset(map(id, run)) else [_merged(run)]))
    )


def _opening_instructions(chat: Conversation) -> int:
    return sum(1 for _ in takewhile(lambda message: message.role in SYSTEM_ROLES, chat.messages))


def _system_as_user(chat: Conversation, start: int) -> Conversation:
    messages = enumerate(chat.messages)
    return _merged_if_changed(
        chat, (replace(one, role="user") if one.role in SYSTEM_ROLES and at >= start else one for at, one in messages)
    )


def _text(message: ChatMessage) -> str:
    return "\n".join(message.texts)


def _followed_by(message: ChatMessage, text: str, gap: str = "\n\n") -> ChatMessage:
    return replace(message, texts=(gap.join(filter(None, [_text(message), text])),))


def _merged(run: list[ChatMessage]) -> ChatMessage:
    if len(run) == 1:
        return run[0]
    rest = {key: value for message in run for key, value in message.rest.items()}
    if reasoning := "\n\n".join(filter(None, (message.rest.get("reasoning") for message in run))):
        rest |= dict.fromkeys(REASONING_KEYS, reasoning)
    return replace(run[0], texts=("\n\n".join(filter(None, map(_text, run))),), rest=rest)
