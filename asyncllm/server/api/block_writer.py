"""What the writers of Responses and Messages have in common. Each gives one answer, as a list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import TypeVar

from asyncllm.chat.blocks import Block, BlockAssembler, BlockDelta, BlockEnd, BlockStart
from asyncllm.chat.events import Finish
from asyncllm.chat.tools.parser import AnswerFormat, AnswerParser
from asyncllm.server.api.fields import Json
from asyncllm.server.http.admission import unavailable
from asyncllm.server.http.response_writer import ResponseWriter, ServerSentEvent, UsageCounter, named_event
from asyncllm.types.outputs import RequestOutput

_Body = TypeVar("_Body")


class BlockWriter(ResponseWriter[_Body]):
    """A whole response is built from the same blocks as a stream, so the two can't disagree."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.usage = UsageCounter()
        self._parser = AnswerParser(answer_format)
        self._answer = BlockAssembler()
        self._has_begun = False

    def collect(self, prompt_index: int, output: RequestOutput) -> None:
        self.events(prompt_index, output)

    def events(self, prompt_index: int, output: RequestOutput) -> list[ServerSentEvent]:
        self.usage.add(prompt_index, output)
        events = self._opening_once()
        for parsed in (event for answer in output.outputs for event in self._parser.read(answer)):
            for event in self._answer.read(parsed):
                match event:
                    case BlockStart():
                        events += self._block_start(event.block)
                    case BlockDelta():
                        events += self._block_delta(event.block, event.text)
                    case BlockEnd():
                        events += self._block_end(event.block)
        return [*map(named_event, events)]

    async def finish(self) -> None:
        if self._ending.reason == "abort":  # neither API has such a reason, and the text must not pass for complete
            raise unavailable("The request was aborted before its answer was complete")

    @property
    def _ending(self) -> Finish:
        return self._answer.finish or Finish("abort")

    def _opening_once(self) -> list[Json]:
        has_begun, self._has_begun = self._has_begun, True
        return [] if has_begun else [*self._opening()]

    @abstractmethod
    def _opening(self) -> Iterable[Json]:
        """The stream's first events. They wait for the first token, when the number of cached tokens is known."""

    @abstractmethod
    def _block_start(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _block_end(self, block: Block) -> Iterable[Json]: ...
