"""The one way from a conversation to its prompt.

A chat template may skip a role, a call or the tools without a word. So it first renders a skeleton of the conversation,
and if a part is missing there, the conversation is put in other words until none is. What can't be is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from asyncllm.chat.conversation import INSTRUCTING, Conversation, Message
from asyncllm.chat.fallbacks import FALLBACKS, Fallback, developer_as_system, user_speaks_first
from asyncllm.chat.options import template_variables
from asyncllm.chat.skeleton import Part, Skeleton
from asyncllm.chat.thinking import close_thought, effort_variables
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.formats import PLAIN
from asyncllm.types.errors import VLLMValidationError

Render = Callable[..., str]  # takes a conversation, and more of the template's variables

_QUESTION = Message("user", ("Why?",))
_MADE_UP_ROLE = "unheard"


def render_prompt(
    dialect: ChatFormat,
    messages: Sequence[Any],
    /,
    *,
    tools: object = None,
    reasoning_effort: object = None,
    chat_template_kwargs: object = None,
    **options: Any,
) -> str:
    """`options` are those of `Tokenizer.apply_chat_template`. It runs the template, so call it off the loop."""
    variables: dict[str, Any] = template_variables(options, chat_template_kwargs) | {"tokenize": False}

    def render(chat: Conversation, **more: Any) -> str:
        return str(dialect.tokenizer.apply_chat_template(**variables | more | chat.for_template()))

    try:
        chat = Conversation.read(messages, tools, variables["documents"], PLAIN)
        if chat.tools or any(message.calls or message.role == "tool" for message in chat.messages):
            chat = replace(
                chat, call_format=dialect.tools.calls or PLAIN, may_call=options.get("tool_choice") != "none"
            )
        if reasoning_effort is not None:
            question = partial(_try_short, render, _only(chat, _QUESTION))
            variables = variables | effort_variables(reasoning_effort, dialect, variables, question)
        if any(message.role == "developer" for message in chat.messages) and not _knows_developer(render, chat):
            chat = developer_as_system(chat)
        if _takes_opener_for_user(render, chat):
            chat = user_speaks_first(chat)
        prompt = render(_apply(_needed_fallbacks(render, Skeleton(chat)), chat))
    except RecursionError:
        raise VLLMValidationError("messages or tools are nested too deep", parameter="messages") from None
    closes = reasoning_effort == "none" and variables.get("add_generation_prompt")
    return close_thought(prompt, dialect.thoughts) if closes else prompt


def _needed_fallbacks(render: Render, skeleton: Skeleton) -> list[Fallback]:
    """Adds fallbacks until every marker appears, then drops those that were not needed."""

    def attempt(chat: Conversation) -> list[Part] | VLLMValidationError:
        try:
            return skeleton.missing_from(render(chat))
        except VLLMValidationError as error:
            return error

    chat, chosen = skeleton.conversation, []
    fault = first_fault = attempt(chat)
    for fallback in FALLBACKS:
        if not fault or (isinstance(fault, list) and not all(part.movable for part in fault)):
            break
        if (changed := fallback(chat)) != chat:
            chosen.append(fallback)
            fault = attempt(chat := changed)
    if fault:
        raise _refusal(fault if isinstance(fault, list) else first_fault)
    for fallback in reversed(chosen[:-1]):
        fewer = [one for one in chosen if one is not fallback]
        if not attempt(_apply(fewer, skeleton.conversation)):
            chosen = fewer
    return chosen


def _apply(fallbacks: list[Fallback], chat: Conversation) -> Conversation:
    for fallback in fallbacks:
        chat = fallback(chat)
    return chat


def _refusal(fault: list[Part] | VLLMValidationError) -> VLLMValidationError:
    if isinstance(fault, VLLMValidationError):
        return fault
    part = min(fault, key=lambda part: part.movable)
    remedy = "Put its text in a user's message, or use a chat template that shows it"
    return VLLMValidationError(
        f"This model's chat template leaves out {part.place}. {remedy}", parameter=part.parameter
    )


def _knows_developer(render: Render, chat: Conversation) -> bool:
    """Many templates write whatever role they are given, though their model has never seen it."""
    developer, unknown = (
        (_try_short(render, _only(chat, Message(role, ("Obey.",)), _QUESTION)) or "").lower()
        for role in ("developer", _MADE_UP_ROLE)
    )
    return "obey." in developer and developer != unknown.replace(_MADE_UP_ROLE, "developer")


def _takes_opener_for_user(render: Render, chat: Conversation) -> bool:
    """Some templates put the first message in a user's turn, whoever said it. No marker goes missing then."""
    role = next((message.role for message in chat.messages if message.role not in INSTRUCTING), "user")
    if role == "user":
        return False
    own, users = (_try_short(render, _only(chat, Message(one, ("Hello.",)), _QUESTION)) for one in (role, "user"))
    return own is not None and own == users


def _only(chat: Conversation, *messages: Message) -> Conversation:
    return replace(chat, messages=list(messages))


def _try_short(render: Render, chat: Conversation, **more: Any) -> str | None:
    try:
        return render(chat, add_generation_prompt=True, continue_final_message=False, **more)
    except VLLMValidationError:
        return None
