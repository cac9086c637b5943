"""`default_chat_template_kwargs`: variables that a server gives its chat template unless a request says otherwise."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from asyncllm.chat.options import template_variables
from asyncllm.config.setting import json_object
from asyncllm.types.errors import StartupError, VLLMValidationError

if TYPE_CHECKING:  # the command line imports this module, and must not wait for the tokenizer's libraries
    from asyncllm.chat.input import ChatInput

_SET_BY_EFFORT = ("reasoning_effort", "enable_thinking", "thinking")


def read_defaults(setting: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Checked at start, or every request would be refused for a variable that its caller never sent."""
    defaults = json_object(setting)
    try:
        template_variables({}, defaults)
    except VLLMValidationError as error:
        raise StartupError(f"default_{error}") from None
    return defaults


def with_defaults(chat: "ChatInput", defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The chat's `chat_template_kwargs`. A default also gives way to a field of the request that means the same."""
    own = {
        **dict.fromkeys(_SET_BY_EFFORT, chat.reasoning_effort),
        "documents": chat.documents or None,
        "add_generation_prompt": False if chat.continue_final_message else chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message or None,
    }
    kept = {name: value for name, value in defaults.items() if own.get(name) is None}
    return {**kept, **(chat.chat_template_kwargs or {})}
