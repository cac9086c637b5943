"""What the bridge returns to the C library."""

from enum import IntEnum
from typing import NamedTuple, Self


class Status(IntEnum):
    """The values are those of `asyncllm_status` in `include/asyncllm.h`."""

    EVENT = -1  # the text is one event of a stream. Callers never see this one
    OK = 0
    INVALID = 1
    CLOSED = 2
    STARTUP = 3
    TIMEOUT = 4
    CANCELLED = 5
    BUSY = 6
    FAILED = 7


class Answer(NamedTuple):
    status: Status
    handle: int = 0
    text: bytes = b""

    @classmethod
    def failure(cls, status: Status, reason: object) -> Self:
        return cls(status, text=str(reason).replace("\0", "\\0").encode(errors="backslashreplace"))
