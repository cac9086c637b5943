"""Applies `reasoning_effort`.

Models have no common switch for thinking, so "none" does three things: it sets the template's variables, closes a
thought that the template opens anyway, and bans the token that would open a new one.
"""

from collections.abc import Callable
from typing import Any

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.formats import ThoughtFormat
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import MAX_LOGIT_BIAS, SamplingParams, invalid

_SWITCHES = ("enable_thinking", "thinking")


def effort_variables(
    effort: object, chat_format: ChatFormat, given: dict[str, Any], render: Callable[..., str | None]
) -> dict[str, Any]:
    """The template variables to add to those `given`.

    `render` tries extra variables on a short chat, and returns None if the template refuses them.
    """
    switches = dict.fromkeys(_SWITCHES, effort != "none")
    if given.get("reasoning_effort", effort) != effort or (effort == "none" and any(map(given.get, _SWITCHES))):
        raise invalid("reasoning_effort", "left out when the template's own variables say otherwise", effort)
    switches = {name: on for name, on in switches.items() if name not in given}
    if render(reasoning_effort=effort, **switches) is not None or (without := render(**switches)) is None:
        return switches | {"reasoning_effort": effort}
    # The template refuses this effort. "none" can still be honoured if there is another way to stop the thinking.
    if effort == "none" and (chat_format.thoughts or without != render(**dict.fromkeys(_SWITCHES, True))):
        return switches
    message = f"reasoning_effort can't be {effort!r:.64}: this model's chat template refuses it"
    raise VLLMValidationError(message, parameter="reasoning_effort")


def close_thought(prompt: str, thoughts: ThoughtFormat | None) -> str:
    """Some templates open a thought whatever they are told. This closes it at once, so that it is empty."""
    if not thoughts or not prompt.rstrip().endswith(thoughts.opener):
        return prompt
    return prompt + (f"\n{thoughts.closer}\n\n" if prompt.endswith("\n") else thoughts.closer)


def params_for_effort(params: SamplingParams, effort: object, chat_format: ChatFormat) -> SamplingParams:
    """For the effort "none", a copy of `params` under which the model can't open a thought."""
    if effort != "none":
        return params
    params = params.clone()
    if chat_format.thoughts:
        opener = chat_format.thoughts.opener
        if (token := chat_format.token(opener)) is None:
            params.bad_words = [*(params.bad_words or ()), opener]
        else:  # unlike a bad word, a bias does not slow decoding
            params.logit_bias = (params.logit_bias or {}) | {token: -MAX_LOGIT_BIAS}
    return params
