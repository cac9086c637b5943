"""A chat's options. Any that we don't know is a variable of the template, so one meant for the engine could vanish."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams, invalid

# The field of SamplingParams for each of its own names, and for those of OpenAI's API and of transformers.
_SAMPLING = {field.name: field.name for field in fields(SamplingParams)} | {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "structured_outputs",
    "top_logprobs": "logprobs",
}
# Names that steer the rendering itself. With `chat_template`, a client could run a program of its own here.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "messages", "self", "tools"),
    *("add_special_tokens", "max_length", "padding", "return_dict", "return_tensors", "tokenize", "truncation"),
}


def template_variables(options: Mapping[str, Any], chat_template_kwargs: object) -> dict[str, Any]:
    """Both as one. Only `chat_template_kwargs` can set a variable that is named like a sampling parameter."""
    for name, value in options.items():
        if name in _SAMPLING:
            message = f"{name} is no option of a chat template: pass SamplingParams({_SAMPLING[name]}=...) to chat"
            raise VLLMValidationError(message, parameter=name, value=value)
    if options.get("tool_choice") not in (None, "auto", "none"):
        raise invalid("tool_choice", "auto or none: only the server forces calls", options["tool_choice"])
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise invalid("chat_template_kwargs", "a dict", chat_template_kwargs)
    given = dict(chat_template_kwargs or {})
    if reserved := given.keys() & _NOT_VARIABLES:
        raise invalid("chat_template_kwargs", "variables of the template only", min(reserved))
    if given.get("documents") and options.get("documents"):
        raise invalid("documents", "left out when chat_template_kwargs has them", options["documents"])
    return {**options, **given, "documents": given.get("documents") or options.get("documents")}
