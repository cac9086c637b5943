"""What the engine and a sandbox worker say to each other. Both import this, so it imports nothing heavy."""

import pickle
from collections.abc import Sequence
from io import BufferedRWPair
from typing import Any, NamedTuple

# A worker drops the rest of a batch once it has spent this long on it, so that the engine can put others first.
BATCH_SECONDS = 0.01


class Spelling(NamedTuple):
    """As much of a tokenizer as a grammar needs."""

    tokens: list[bytes]
    all_special_ids: list[int]

    def token_bytes(self, token: int) -> bytes:
        return self.tokens[token]


class Limits(NamedTuple):
    seconds: float  # of CPU time, for each call
    memory_bytes: int  # for all that one worker holds, beside the vocabulary


class Rules(NamedTuple):
    grammar: bytes  # Lark, compressed, since a request may wait long and its schema expands
    stop_tokens: frozenset[int]


class Call(NamedTuple):
    """Asks for the mask that follows `tokens`. With `rules`, they are the whole answer; else only what is new."""

    answer: int
    tokens: Sequence[int]
    rules: Rules | None


class Batch(NamedTuple):
    forgotten: list[int]  # answers that have ended
    calls: list[Call]


class Reply(NamedTuple):
    mask: bytes
    fault: str | None  # why there is no mask
    seconds: float
    ends_batch: bool


def send(stream: BufferedRWPair, message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def receive(stream: BufferedRWPair) -> Any:
    try:
        return pickle.load(stream)
    except pickle.UnpicklingError as error:  # the sender died in the middle of it
        raise EOFError from error
