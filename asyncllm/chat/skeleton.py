"""Finds what a template leaves out of a conversation, by putting a marker in the place of each part."""

import re
from dataclasses import replace
from typing import NamedTuple

from asyncllm.chat.conversation import INSTRUCTING, Call, Conversation, Json, Message

_STEM = "73019462"  # digits, which no escaping or change of case alters
_MARKER = re.compile(_STEM + r"(\d{7})")
_ROLES = (*INSTRUCTING, "user", "assistant", "tool")


class Part(NamedTuple):
    parameter: str
    place: str  # as an error names it
    movable: bool = True  # whether it would mean the same somewhere else in the conversation


class Skeleton:
    """Only texts and names are replaced, so the template sees the roles and calls that it will in the real thing."""

    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[Part] = []
        messages = zip(conversation.messages, conversation.speaks_by_name(), strict=True)
        self.conversation = replace(
            conversation,
            messages=[self._message(one, f"messages[{index}]", named) for index, (one, named) in enumerate(messages)],
            tools=[self._tool(one, Part("tools", f"tools[{index}]")) for index, one in enumerate(conversation.tools)],
            documents=[self._document(one, f"documents[{index}]") for index, one in enumerate(conversation.documents)],
        )

    def missing_from(self, prompt: str) -> list[Part]:
        found = set(map(int, _MARKER.findall(prompt)))
        return [part for number, part in enumerate(self._parts) if number not in found]

    def _marker(self, part: Part) -> str:
        self._parts.append(part)
        return f"m{_STEM}{len(self._parts) - 1:07}"

    def _message(self, message: Message, place: str, named: bool) -> Message:
        part = Part("messages", f"{place}, whose role is {message.role[:64]!r}", message.role in _ROLES)
        texts = tuple(text and self._marker(part) for text in message.texts)
        if not any(texts) and message.role not in (*INSTRUCTING, "user", "assistant"):
            texts = (self._marker(part),)  # even an empty result says that its call is over
        calls = tuple(self._call(call, Part("messages", f"{place}.tool_calls")) for call in message.calls)
        name = self._marker(Part("messages", f"{place}.name")) if named else message.name
        return replace(message, texts=texts, name=name, calls=calls)

    def _call(self, call: Call, part: Part) -> Call:
        arguments = call.arguments
        if isinstance(arguments, str):
            arguments = self._marker(part)
        elif arguments:
            arguments = arguments | {self._marker(part): self._marker(part)}
        return Call(call.id, self._marker(part), arguments)

    def _tool(self, tool: Json, part: Part) -> Json:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"], part)}
        marked: Json = {key: self._marker(part) for key in ("name", "description") if _has_text(tool, key)}
        match tool.get("parameters"):
            case {"properties": dict(properties)} if properties:
                another = {self._marker(part): {"type": "string", "description": "Another"}}
                marked["parameters"] = tool["parameters"] | {"properties": properties | another}
        return tool | marked

    def _document(self, document: Json, place: str) -> Json:
        keys = [key for key in document if _has_text(document, key)]
        return document | {key: self._marker(Part("documents", f"{place}[{key!r:.64}]", False)) for key in keys}


def _has_text(fields: Json, key: str) -> bool:
    return isinstance(fields.get(key), str) and fields[key] != ""
