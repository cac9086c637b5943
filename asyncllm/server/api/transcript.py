"""Builds the messages and tools that chat templates take, from an API that spells them otherwise."""

from collections.abc import Sequence

from asyncllm.server.api.fields import Json


class Transcript:
    """An assistant's thought, text and calls come one by one, and are gathered into one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def messages(self) -> list[Json]:
        """Thoughts are joined only here. To join each as it comes would take quadratic time."""
        return [
            one | {"reasoning": "\n\n".join(one["reasoning"])} if "reasoning" in one else one for one in self._messages
        ]

    def add_text(self, role: str, texts: Sequence[str]) -> None:
        if role == "assistant":
            self._assistant()["content"] += texts
        else:
            self._messages.append({"role": role, "content": [*texts]})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, texts: Sequence[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [*texts]})

    def _assistant(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def function_tool(name: object, description: object, parameters: object, strict: object) -> Json:
    """The keys are in the order that chat clients send, so that a tool gives the same prompt through every API."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def paragraphs(*texts: object) -> object:
    """Joins the texts that are given. One that is no string is returned alone, for the checks of `chat` to refuse."""
    given = [text for text in texts if text is not None]
    if wrong := [text for text in given if not isinstance(text, str)]:
        return wrong[0]
    return "\n\n".join(filter(None, map(str, given))) if given else None
