"""Writes each block of an answer as an output item, and as the events that stream it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from asyncllm.chat.blocks import Block
from asyncllm.server.api.fields import Json
from asyncllm.server.responses.history import item_id
from asyncllm.server.responses.tools import ToolName, custom_input


class OutputItem(ABC):
    """The methods that yield events leave out the fields that all have: `output_index` and `sequence_number`."""

    id_prefix: str

    def __init__(self, block: Block, response_id: str) -> None:
        self._block = block
        self._id = item_id(self.id_prefix, response_id, block.index)

    def whole(self) -> Json:
        return {
            "id": self._id,
            "status": "incomplete" if self._block.is_cut_off else "completed",
            **self._fields(filled=True),
        }

    def start(self) -> Iterator[Json]:
        item = {"id": self._id, "status": "in_progress", **self._fields(filled=False)}
        yield {"type": "response.output_item.added", "item": item}

    @abstractmethod
    def delta(self, text: str) -> Iterator[Json]: ...

    def end(self) -> Iterator[Json]:
        yield {"type": "response.output_item.done", "item": self.whole()}

    @abstractmethod
    def _fields(self, filled: bool) -> Json:
        """The fields of this type of item. Unless `filled`, they are as at its start, with no text."""

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, **fields}


class _TextItem(OutputItem):
    """An item whose content is one part of text."""

    part_type: str

    def start(self) -> Iterator[Json]:
        yield from super().start()
        yield self._event("content_part.added", content_index=0, part=self._part(""))

    def delta(self, text: str) -> Iterator[Json]:
        yield self._event(f"{self.part_type}.delta", content_index=0, delta=text, logprobs=[])

    def end(self) -> Iterator[Json]:
        yield self._event(f"{self.part_type}.done", content_index=0, text=self._block.text, logprobs=[])
        yield self._event("content_part.done", content_index=0, part=self._part(self._block.text))
        yield from super().end()

    def _content(self, filled: bool) -> list[Json]:
        return [self._part(self._block.text)] if filled else []

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}


class _Message(_TextItem):
    id_prefix, part_type = "msg", "output_text"

    def _fields(self, filled: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(filled)}

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": []}


class _Reasoning(_TextItem):
    id_prefix, part_type = "rs", "reasoning_text"

    def _fields(self, filled: bool) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(filled)}


class _Call(OutputItem):
    def __init__(self, block: Block, response_id: str, tool: ToolName) -> None:
        super().__init__(block, response_id)
        self._names = {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            self._names["namespace"] = tool.namespace


class _FunctionCall(_Call):
    id_prefix = "fc"

    def delta(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def end(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", name=self._names["name"], arguments=self._block.text)
        yield from super().end()

    def _fields(self, filled: bool) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._block.text if filled else ""}


class _CustomCall(_Call):
    id_prefix = "ctc"

    def delta(self, text: str) -> Iterator[Json]:
        """The input is known once its JSON is whole. Until then, empty deltas show that the stream is alive."""
        yield self._event("custom_tool_call_input.delta", delta="")

    def end(self) -> Iterator[Json]:
        text = custom_input(self._block.text)
        yield self._event("custom_tool_call_input.delta", delta=text)
        yield self._event("custom_tool_call_input.done", input=text)
        yield from super().end()

    def _fields(self, filled: bool) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": custom_input(self._block.text) if filled else ""}


def output_item(block: Block, response_id: str, tools: Mapping[str, ToolName]) -> OutputItem:
    if block.kind != "call":
        return (_Message if block.kind == "text" else _Reasoning)(block, response_id)
    tool = tools[block.name]
    return (_CustomCall if tool.is_custom else _FunctionCall)(block, response_id, tool)
