"""The messages between the engine and the sandbox's processes, which are pickled over a socket.

A mask queue sends its worker a `MaskBatch`, and gets one `MaskReply` for each request in it, in order. The sandbox
imports this module too, so it must not import anything large, such as numpy or the tokenizer.
"""

import pickle
from collections.abc import Sequence
from enum import Enum, auto
from io import BufferedRWPair
from typing import Any, NamedTuple, Self

# A worker skips the rest of a batch once it has spent this much CPU time on it. The engine queues the skipped requests
# again, and can put cheaper ones ahead of them.
BATCH_SECONDS = 0.01
# A worker stops a forecast, or a draft's masks, once it has spent this much CPU time on them, and sends what it has.
GUESS_SECONDS = 0.005


class Vocabulary(NamedTuple):
    """The part of a tokenizer that llguidance needs."""

    tokens: list[bytes]  # the bytes of each of the model's tokens, by id
    special_ids: list[int]


class WorkerLimits(NamedTuple):
    seconds: float  # of CPU time, for each mask request
    memory_bytes: int  # for all of a worker's grammars and matchers together; the vocabulary is not counted


class MatcherSpec(NamedTuple):
    """What a worker needs to create a matcher."""

    grammar: bytes  # Lark text, compressed, because it can be large and is kept for as long as its request waits
    stop_tokens: frozenset[int]


class Question(Enum):
    """What a reply's `mask` holds."""

    MASK = auto()  # the mask that follows the tokens
    DRAFT = auto()  # the masks that follow the draft's guesses, joined, for as long as the guesses are allowed
    FORECAST = auto()  # a packed `Forecast`


class Forecast(NamedTuple):
    """The text that probably follows an answer's tokens."""

    text: bytes = b""
    bases: bytes = b""  # a `Basis` for each byte

    def pack(self) -> bytes:
        return self.text + self.bases

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(packed[: len(packed) // 2], packed[len(packed) // 2 :])


class MaskRequest(NamedTuple):
    """Asks a matcher to consume `tokens`, and to answer a question about what follows them.

    If the worker does not have the matcher yet, `spec` is given and `tokens` is the whole answer so far. Otherwise
    `tokens` has only those that came since the matcher's last request.
    """

    matcher_id: int
    tokens: Sequence[int]
    spec: MatcherSpec | None
    question: Question = Question.MASK
    draft: Sequence[int] = ()


class MaskBatch(NamedTuple):
    released: list[int]  # the ids of matchers that the worker can free, because their answers have ended
    requests: list[MaskRequest]


class MaskReply(NamedTuple):
    mask: bytes
    error: str | None  # llguidance's reason, if it could not compute the mask
    seconds: float  # the CPU time that the request took
    ends_batch: bool  # the worker has used up BATCH_SECONDS, and skips the batch's other requests


def send(stream: BufferedRWPair, message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def receive(stream: BufferedRWPair) -> Any:
    try:
        return pickle.load(stream)
    except pickle.UnpicklingError as error:  # the sender died in the middle of a message
        raise EOFError from error
