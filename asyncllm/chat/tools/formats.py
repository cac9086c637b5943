"""How each family of models writes its tool calls and its thoughts."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass, replace
from typing import Any

ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"


@dataclass(frozen=True)
class CallFormat:
    """A call is `opener`, a JSON object of its name and arguments, and `closer`."""

    opener: str = ""
    closer: str = ""
    padding: str = ""  # inside the opener and the closer
    separator: str = ""  # between calls
    arguments_key: str = "arguments"
    bare: bool = False  # calls that start the answer need no opener
    listed: bool = False  # one opener, then a JSON list of all the calls
    name_first: bool = False  # `name[ARGS]{...}` in place of the object
    inner_markers: tuple[str, ...] = ()
    short_ids: bool = False  # the template refuses any id but one of nine letters and digits

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, *self.inner_markers) if marker]

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Writes calls, each a name and its arguments, as the model would."""
        if self.name_first:
            bodies = [name + ARGS + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls]
        else:
            objects = ({"name": name, self.arguments_key: arguments} for name, arguments in calls)
            bodies = [json.dumps(one, ensure_ascii=False) for one in objects]
        if self.listed:
            return f"{self.opener}[{self.separator.join(bodies)}]{self.closer}"
        opener = "" if self.bare else self.opener
        return self.separator.join(opener + self.padding + body + self.padding + self.closer for body in bodies)

    def new_id(self) -> str:
        return self.accepted_id(f"call_{secrets.token_hex(12)}")

    def accepted_id(self, given: str) -> str:
        """An id that the template accepts. It is deterministic, so results match their calls and prompts cache."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str


HERMES = CallFormat("<tool_call>", "</tool_call>", padding="\n", separator="\n")
LLAMA = CallFormat("<|python_tag|>", separator="; ", arguments_key="parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", separator=", ", listed=True, inner_markers=(ARGS, CALL_ID), short_ids=True)
MISTRAL_ARGS = replace(MISTRAL, separator="", listed=False, name_first=True)
# For a model whose template and vocabulary show no format. SmolLM2 is trained on this one.
PLAIN = CallFormat("<tool_call>", "</tool_call>", separator=", ", bare=True, listed=True)

THINK = ThoughtFormat("<think>", "</think>")

# The keys are vLLM's values for --tool-call-parser and --reasoning-parser.
CALL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}
THOUGHT_FORMATS = {"deepseek_r1": THINK, "mistral": ThoughtFormat("[THINK]", "[/THINK]"), "qwen3": THINK}
