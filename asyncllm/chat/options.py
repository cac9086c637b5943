"""Checks a chat's options.

An option that we don't know is passed to the template as a variable, and a template ignores variables that it does not
use. So options that are meant for the engine are refused here, or they would be dropped in silence.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams, invalid

# Maps each name of a sampling parameter (ours, OpenAI's or that of transformers) to its field in SamplingParams.
_SAMPLING = {field.name: field.name for field in fields(SamplingParams)} | {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "structured_outputs",
    "top_logprobs": "logprobs",
}
# These control the rendering itself. For one, setting `chat_template` would let a client run a template of its own.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "messages", "self", "tools"),
    *("add_special_tokens", "max_length", "padding", "return_dict", "return_tensors", "tokenize", "truncation"),
}


def with_generation_prompt(options: dict[str, Any]) -> dict[str, Any]:
    """By default, a prompt ends by opening the assistant's turn, unless its final message is to be continued."""
    return {"add_generation_prompt": not options.get("continue_final_message")} | options


def template_variables(options: Mapping[str, Any], chat_template_kwargs: object) -> dict[str, Any]:
    """Merges the two. Only `chat_template_kwargs` can set a variable that is named like a sampling parameter."""
    for name, value in options.items():
        if name in _SAMPLING:
            message = f"{name} is no option of a chat template: pass SamplingParams({_SAMPLING[name]}=...) to chat"
            raise VLLMValidationError(message, parameter=name, value=value)
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise invalid("chat_template_kwargs", "a dict", chat_template_kwargs)
    given = dict(chat_template_kwargs or {})
    if reserved := given.keys() & _NOT_VARIABLES:
        raise invalid("chat_template_kwargs", "variables of the template only", min(reserved))
    if given.get("documents") and options.get("documents"):
        raise invalid("documents", "left out when chat_template_kwargs has them", options["documents"])
    return {**options, **given, "documents": given.get("documents") or options.get("documents")}
