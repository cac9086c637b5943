"""Rewrites of a conversation that keep its meaning, for a template that drops or refuses a part of it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from asyncllm.chat.conversation import SYSTEM_ROLES, ChatMessage, Conversation
from asyncllm.text.chat_template import REASONING_KEYS

Fallback = Callable[[Conversation], Conversation]


def developer_as_system(chat: Conversation) -> Conversation:
    return _with(chat, (replace(one, role="system") if one.role == "developer" else one for one in chat.messages))


def describe_tools(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    lines = ["These tools exist. The parameters of each are the JSON Schema of its arguments."]
    lines += [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in chat.tools]
    if chat.may_call:
        example = chat.call_format.write([("the tool's name", {"an argument": "its value"})])
        lines += ["If you need no tool, answer in plain text. To use one, answer with only this:", example]
    else:
        lines.append("You can't use them now, so answer in plain text.")
    first, *others = chat.messages
    if first.role not in SYSTEM_ROLES:
        first, others = ChatMessage("system"), chat.messages
    return replace(chat, messages=[_followed_by(first, "\n".join(lines)), *others], tools=[])


def names_in_text(chat: Conversation) -> Conversation:
    def named(message: ChatMessage) -> ChatMessage:
        return replace(message, name=None, texts=(f"{message.name}: {_text(message)}",))

    pairs = zip(chat.messages, chat.names_matter(), strict=True)
    return _with(chat, (named(one) if by_name else one for one, by_name in pairs))


def join_parts(chat: Conversation) -> Conversation:
    return _with(chat, (replace(one, texts=(_text(one),)) if len(one.texts) > 1 else one for one in chat.messages))


def merge_neighbours(chat: Conversation) -> Conversation:
    """Merges consecutive messages of one role, for a template that wants the roles to alternate."""

    def side(message: ChatMessage) -> str | None:
        role = "system" if message.role in SYSTEM_ROLES else message.role
        return role if role in ("system", "user", "assistant") and not message.calls else None

    runs = ((role, list(run)) for role, run in groupby(chat.messages, side))
    return _with(chat, (one for role, run in runs for one in ([_merged(run)] if role and len(run) > 1 else run)))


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
        calls = chat.call_format.write([(call.name, call.arguments) for call in message.calls])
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


def _merged_if_changed(chat: Conversation, messages: Iterator[ChatMessage]) -> Conversation:
    changed = _with(chat, messages)
    return chat if changed == chat else merge_neighbours(changed)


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
    rest = {key: value for message in run for key, value in message.rest.items()}
    if reasoning := "\n\n".join(filter(None, (message.rest.get("reasoning") for message in run))):
        rest |= dict.fromkeys(REASONING_KEYS, reasoning)
    return replace(run[0], texts=("\n\n".join(filter(None, map(_text, run))),), rest=rest)
