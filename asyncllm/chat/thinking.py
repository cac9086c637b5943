"""`reasoning_effort`. Models have no common switch, so "none" uses every means there is."""

from collections.abc import Callable
from typing import Any

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.formats import ThoughtFormat
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import MAX_LOGIT_BIAS, SamplingParams, invalid

_SWITCHES = ("enable_thinking", "thinking")


def effort_variables(
    effort: object, dialect: ChatFormat, given: dict[str, Any], render: Callable[..., str | None]
) -> dict[str, Any]:
    """What to add to the variables `given`. `render` takes more of them, and gives a short chat's prompt or None."""
    switches = dict.fromkeys(_SWITCHES, effort != "none")
    if given.get("reasoning_effort", effort) != effort or (effort == "none" and any(map(given.get, _SWITCHES))):
        raise invalid("reasoning_effort", "left out when the template's own variables say otherwise", effort)
    switches = {name: on for name, on in switches.items() if name not in given}
    if render(reasoning_effort=effort, **switches) is not None or (without := render(**switches)) is None:
        return switches | {"reasoning_effort": effort}
    # The template has a list of efforts, and this is not in it.
    if effort == "none" and (dialect.thoughts or without != render(**dict.fromkeys(_SWITCHES, True))):
        return switches
    message = f"reasoning_effort can't be {effort!r:.64}: this model's chat template refuses it"
    raise VLLMValidationError(message, parameter="reasoning_effort")


def close_thought(prompt: str, thoughts: ThoughtFormat | None) -> str:
    """Some templates start the answer with a thought, whatever they are told. This leaves it empty."""
    if not thoughts or not prompt.rstrip().endswith(thoughts.opener):
        return prompt
    return prompt + (f"\n{thoughts.closer}\n\n" if prompt.endswith("\n") else thoughts.closer)


def without_thoughts(params: SamplingParams, dialect: ChatFormat) -> SamplingParams:
    """A copy under which the model can't open a thought of its own."""
    params = params.clone()
    if dialect.thoughts:
        opener = dialect.thoughts.opener
        if (token := dialect.token(opener)) is None:
            params.bad_words = [*(params.bad_words or ()), opener]
        else:  # unlike a bad word, a bias does not slow decoding
            params.logit_bias = (params.logit_bias or {}) | {token: -MAX_LOGIT_BIAS}
    return params
