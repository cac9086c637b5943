"""What each API implements to turn a generation's outputs into its own response."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from asyncllm.server.http.json_writer import json_pieces
from asyncllm.types.outputs import RequestOutput

_Body_co = TypeVar("_Body_co", covariant=True)


# A server-sent event: the bytes before its JSON, and the value to write. An API that names its events starts each with
# an `event:` line.
ServerSentEvent = tuple[bytes, object]
DATA = b"data: "


def named_event(data: Mapping[str, object]) -> ServerSentEvent:
    """An event that is named after the `type` in its data."""
    return f"event: {data['type']}\ndata: ".encode(), data


def event_pieces(events: Sequence[ServerSentEvent]) -> Iterator[bytes]:
    for start, data in events:
        yield start
        yield from json_pieces(data)
        yield b"\n\n"


class UsageCounter:
    """Counts a generation's tokens, over all of its prompts and answers."""

    def __init__(self) -> None:
        self.generated = 0
        self._latest: dict[int, RequestOutput] = {}  # by the prompt's index

    def add(self, prompt_index: int, output: RequestOutput) -> None:
        self._latest[prompt_index] = output
        for answer in output.outputs:
            self.generated += len(answer.token_ids)

    def prompt_tokens(self) -> tuple[int, int, dict[str, int]]:
        """How many there are, how many of them were cached, and the cached ones by the tier that had them."""
        total = cached = 0
        by_tier: dict[str, int] = {}
        for output in self._latest.values():
            total += len(output.prompt_token_ids)
            cached += output.num_cached_tokens or 0
            for tier, count in output.cached_tokens_by_tier.items():
                by_tier[tier] = by_tier.get(tier, 0) + count
        return total, cached, by_tier


class ResponseWriter(Protocol[_Body_co]):
    """Writes one response. A streamed one uses `events` and `last_events`; any other uses `collect` and `body`.

    Bodies and events may have lazy fields (see `json_pieces`). An event may have lazy lists only if logprobs or
    several answers were asked for, since all other events are encoded in one call.
    """

    id: str  # the engine names its requests after it, so it shows in logs and traces
    usage: UsageCounter

    def collect(self, prompt_index: int, output: RequestOutput) -> None: ...

    async def finish(self) -> None:
        """Is called after the last output, and before the client can learn that the response is complete."""
        return

    def body(self) -> _Body_co: ...

    def events(self, prompt_index: int, output: RequestOutput) -> Sequence[ServerSentEvent]: ...

    def last_events(self, error: Exception | None) -> Sequence[ServerSentEvent]:
        """The events that end the stream. `error` is what cut it short, if anything did."""
