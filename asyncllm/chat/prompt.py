"""Renders a conversation as a prompt, and makes sure that no part of it is lost.

A chat template may silently skip a role, a call or the tools. So we first render a skeleton of the conversation, in
which each part is a marker. If a marker is missing, we rewrite the conversation with fallbacks until all appear. If no
fallback helps, the request is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from asyncllm.chat.conversation import SYSTEM_ROLES, ChatMessage, Conversation
from asyncllm.chat.fallbacks import FALLBACKS, Fallback, developer_as_system, user_speaks_first
from asyncllm.chat.options import template_variables
from asyncllm.chat.skeleton import MarkedPart, Skeleton
from asyncllm.chat.thinking import close_thought, effort_variables
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.formats import PLAIN
from asyncllm.types.errors import VLLMValidationError

Render = Callable[..., str]  # takes a conversation, and more of the template's variables

_QUESTION = ChatMessage("user", ("Why?",))
_MADE_UP_ROLE = "unheard"


def render_prompt(
    chat_format: ChatFormat,
    messages: Sequence[Any],
    /,
    *,
    tools: object = None,
    reasoning_effort: object = None,
    chat_template_kwargs: object = None,
    **options: Any,
) -> str:
    """`options` are those of `Tokenizer.apply_chat_template`. This blocks, so call it on a thread."""
    variables: dict[str, Any] = template_variables(options, chat_template_kwargs) | {"tokenize": False}

    def render(chat: Conversation, **more: Any) -> str:
        return str(chat_format.tokenizer.apply_chat_template(**variables | more | chat.for_template()))

    try:
        chat = Conversation.read(messages, tools, variables["documents"], PLAIN)
        if chat.tools or any(message.calls or message.role == "tool" for message in chat.messages):
            support, may_call = chat_format.tools, options.get("tool_choice") != "none"
            chat = replace(
                chat, call_format=support.calls or PLAIN, may_call=may_call, has_tool_turns=support.is_native
            )
        if reasoning_effort is not None:
            question = partial(_render_or_none, render, _only(chat, _QUESTION))
            variables = variables | effort_variables(reasoning_effort, chat_format, variables, question)
        if any(message.role == "developer" for message in chat.messages) and not _knows_developer(render, chat):
            chat = developer_as_system(chat)
        if _renders_first_as_user(render, chat):
            chat = user_speaks_first(chat)
        prompt = render(_apply(_needed_fallbacks(render, Skeleton(chat)), chat))
    except RecursionError:
        raise VLLMValidationError("messages or tools are nested too deep", parameter="messages") from None
    closes = reasoning_effort == "none" and variables.get("add_generation_prompt")
    return close_thought(prompt, chat_format.thoughts) if closes else prompt


def _needed_fallbacks(render: Render, skeleton: Skeleton) -> list[Fallback]:
    """Adds fallbacks until every marker appears, then drops those that were not needed."""

    def attempt(chat: Conversation) -> list[MarkedPart] | VLLMValidationError:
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


def _refusal(fault: list[MarkedPart] | VLLMValidationError) -> VLLMValidationError:
    if isinstance(fault, VLLMValidationError):
        return fault
    part = min(fault, key=lambda part: part.movable)
    remedy = "Put its text in a user's message, or use a chat template that shows it"
    return VLLMValidationError(
        f"This model's chat template leaves out {part.place}. {remedy}", parameter=part.parameter
    )


def _knows_developer(render: Render, chat: Conversation) -> bool:
    """Whether the template treats "developer" differently from a made-up role.

    Many templates write whatever role they are given, though their model has never seen it.
    """
    developer, unknown = (
        (_render_or_none(render, _only(chat, ChatMessage(role, ("Obey.",)), _QUESTION)) or "").lower()
        for role in ("developer", _MADE_UP_ROLE)
    )
    return "obey." in developer and developer != unknown.replace(_MADE_UP_ROLE, "developer")


def _renders_first_as_user(render: Render, chat: Conversation) -> bool:
    """Some templates put the first message in a user's turn, whatever its role. The skeleton can't detect that."""
    role = next((message.role for message in chat.messages if message.role not in SYSTEM_ROLES), "user")
    if role == "user":
        return False
    own, users = (
        _render_or_none(render, _only(chat, ChatMessage(one, ("Hello.",)), _QUESTION)) for one in (role, "user")
    )
    return own is not None and own == users


def _only(chat: Conversation, *messages: ChatMessage) -> Conversation:
    return replace(chat, messages=list(messages))


def _render_or_none(render: Render, chat: Conversation, **more: Any) -> str | None:
    try:
        return render(chat, add_generation_prompt=True, continue_final_message=False, **more)
    except VLLMValidationError:
        return None
