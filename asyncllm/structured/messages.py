"""The messages between the engine and the sandbox's processes, which are pickled over a socket.

A mask queue sends its worker a `MaskBatch`, and gets one `MaskReply` for each request in it, in order. The sandbox
imports this module too, so it must not import anything large, such as numpy or the tokenizer.
"""

import pickle
from collections.abc import Sequence
from io import BufferedRWPair
from typing import Any, NamedTuple

# A worker skips the rest of a batch once it has spent this much CPU time on it. The engine queues the skipped requests
# again, and can put cheaper ones ahead of them.
BATCH_SECONDS = 0.01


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


class MaskRequest(NamedTuple):
    """Asks a matcher to consume `tokens`, and to compute the mask that follows them.

    If the worker does not have the matcher yet, `spec` is given and `tokens` is the whole answer so far. Otherwise
    `tokens` has only those that came since the matcher's last request.
    """

    matcher_id: int
    tokens: Sequence[int]
    spec: MatcherSpec | None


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
