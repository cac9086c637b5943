"""Applies `reasoning_effort`.

Models have no common switch for thinking, so "none" does three things: it sets the template's variables, closes a
thought that the template opens anyway, and bans the token that would open a new one.
"""

from collections.abc import Callable
from typing import Any

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.markup import ThoughtFormat
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import MAX_LOGIT_BIAS, SamplingParams, invalid

_SWITCHES = ("enable_thinking", "thinking")
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")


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
    known = chat_format.thoughts.efforts if chat_format.thoughts else ()
    for level in _nearest_first(effort, known):
        if render(reasoning_effort=level, **switches) is not None:
            return switches | {"reasoning_effort": level}
    if (without := render(**switches)) is None:
        return switches | {"reasoning_effort": effort}
    # The template refuses this effort. "none" can still be honoured if there is another way to stop the thinking.
    if effort == "none" and (chat_format.thoughts or without != render(**dict.fromkeys(_SWITCHES, True))):
        return switches
    message = f"reasoning_effort can't be {effort!r:.64}: this model's chat template refuses it"
    raise VLLMValidationError(message, parameter="reasoning_effort")


def _nearest_first(effort: object, known: tuple[str, ...]) -> list[object]:
    """Each model has a few levels of its own, and a client can't know which. Of two as near, the higher is first."""
    if effort == "none" and known:
        return [known[0]]
    if not isinstance(effort, str) or effort not in _LEVELS:
        return [effort]
    wanted = _LEVELS.index(effort) + 0.1
    return [*sorted(known or _LEVELS, key=lambda level: abs(_LEVELS.index(level) - wanted))]


def close_thought(prompt: str, thoughts: ThoughtFormat | None) -> str:
    """Some templates open a thought whatever they are told. This closes it at once, so that it is empty."""
    if thoughts and thoughts.channels:  # such a model always starts with a thought, so it is given an empty one
        return prompt + thoughts.opener + thoughts.closer
    if not thoughts or not prompt.rstrip().endswith(thoughts.opener):
        return prompt
    return prompt + (f"\n{thoughts.closer}\n\n" if prompt.endswith("\n") else thoughts.closer)


def params_for_effort(params: SamplingParams, effort: object, chat_format: ChatFormat) -> SamplingParams:
    """For the effort "none", a copy of `params` under which the model can't open a thought."""
    if effort != "none":
        return params
    params = params.clone()
    if chat_format.thoughts and not chat_format.thoughts.channels:  # there, the same token opens the reply
        opener = chat_format.thoughts.markers[0]
        if (token := chat_format.token(opener)) is None:
            params.bad_words = [*(params.bad_words or ()), opener]
        else:  # unlike a bad word, a bias does not slow decoding
            params.logit_bias = (params.logit_bias or {}) | {token: -MAX_LOGIT_BIAS}
    return params
