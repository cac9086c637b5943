"""Groups an answer's events into blocks: a thought, a text or a call, each with a start and an end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Literal, NamedTuple

from asyncllm.chat.events import ArgumentsDelta, ChatEvent, Finish, ReasoningDelta, TextDelta, ToolCallStart

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool that it calls
    is_cut_off: bool = False  # the answer reached its length limit inside this block
    written: StringIO = field(default_factory=StringIO)

    @property
    def text(self) -> str:
        """What has been written so far. For a call, that is the JSON of its arguments."""
        return self.written.getvalue()


class BlockStart(NamedTuple):
    block: Block


class BlockDelta(NamedTuple):
    block: Block
    text: str


class BlockEnd(NamedTuple):
    block: Block


BlockEvent = BlockStart | BlockDelta | BlockEnd


class BlockAssembler:
    """One block is open at a time. A finished answer has at least one, since clients read the first without looking."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish: Finish | None = None

    def read(self, event: ChatEvent) -> Iterator[BlockEvent]:
        match event:
            case ReasoningDelta():
                yield from self._write("reasoning", event.text)
            case TextDelta():
                yield from self._write("text", event.text)
            case ToolCallStart():
                yield from self._start(Block(len(self.blocks), "call", event.id, event.name))
            case ArgumentsDelta():
                yield from self._write("call", event.text)
            case Finish():
                if not self.blocks:
                    yield from self._start(Block(0, "text"))
                self.finish = event
                self.blocks[-1].is_cut_off = event.reason in ("length", "abort")
                yield BlockEnd(self.blocks[-1])

    def _write(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(Block(len(self.blocks), kind))
        self.blocks[-1].written.write(text)
        yield BlockDelta(self.blocks[-1], text)

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        if self.blocks:
            yield BlockEnd(self.blocks[-1])
        self.blocks.append(block)
        yield BlockStart(block)
