"""Finds what a template leaves out of a conversation, by putting a marker in the place of each part."""

import re
from dataclasses import replace
from typing import NamedTuple

from asyncllm.chat.conversation import SYSTEM_ROLES, ChatMessage, Conversation, Json, ToolCall

_STEM = "73019462"  # digits, which no escaping or change of case alters
_MARKER = re.compile(_STEM + r"(\d{7})")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


class MarkedPart(NamedTuple):
    parameter: str
    place: str  # where it is in the request, for an error message
    movable: bool = True  # whether it would mean the same somewhere else in the conversation


class Skeleton:
    """A conversation with markers for its texts and names. Roles and calls stay, so a template treats both alike."""

    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[MarkedPart] = []
        messages = zip(conversation.messages, conversation.names_matter(), strict=True)
        self.conversation = replace(
            conversation,
            messages=[self._message(one, f"messages[{index}]", named) for index, (one, named) in enumerate(messages)],
            tools=[
                self._tool(one, MarkedPart("tools", f"tools[{index}]")) for index, one in enumerate(conversation.tools)
            ],
            documents=[self._document(one, f"documents[{index}]") for index, one in enumerate(conversation.documents)],
        )

    def missing_from(self, prompt: str) -> list[MarkedPart]:
        found = set(map(int, _MARKER.findall(prompt)))
        return [part for number, part in enumerate(self._parts) if number not in found]

    def _marker(self, part: MarkedPart) -> str:
        self._parts.append(part)
        return f"m{_STEM}{len(self._parts) - 1:07}"

    def _message(self, message: ChatMessage, place: str, named: bool) -> ChatMessage:
        part = MarkedPart("messages", f"{place}, whose role is {message.role[:64]!r}", message.role in _ROLES)
        texts = tuple(text and self._marker(part) for text in message.texts)
        if not any(texts) and message.role not in (*SYSTEM_ROLES, "user", "assistant"):
            texts = (self._marker(part),)  # even an empty result must appear: it tells the model that its call is over
        calls = tuple(self._call(call, MarkedPart("messages", f"{place}.tool_calls")) for call in message.calls)
        name = self._marker(MarkedPart("messages", f"{place}.name")) if named else message.name
        return replace(message, texts=texts, name=name, calls=calls)

    def _call(self, call: ToolCall, part: MarkedPart) -> ToolCall:
        arguments = call.arguments
        if isinstance(arguments, str):
            arguments = self._marker(part)
        elif arguments:
            arguments = arguments | {self._marker(part): self._marker(part)}
        return ToolCall(call.id, self._marker(part), arguments)

    def _tool(self, tool: Json, part: MarkedPart) -> Json:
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
        return document | {key: self._marker(MarkedPart("documents", f"{place}[{key!r:.64}]", False)) for key in keys}


def _has_text(fields: Json, key: str) -> bool:
    return isinstance(fields.get(key), str) and fields[key] != ""
