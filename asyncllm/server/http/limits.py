"""The server's timeouts and buffer sizes. No flag sets them; tests pass smaller ones."""

from typing import NamedTuple


class HttpLimits(NamedTuple):
    head_seconds: float = 30.0  # to send a request's line and headers; a new connection's time starts at once
    body_patience_seconds: float = 30.0  # how long a body may pause, or lag behind the slowest allowed rate
    stall_seconds: float = 60.0  # how long a client may read nothing of a response that has filled the buffers
    memory_wait_seconds: float = 10.0  # how long a request waits for room in the memory budget
    measure_seconds: float = 0.5  # how often growing answers are measured against the memory budget
    chunk_bytes: int = 2**18  # a large response is made and sent in chunks of about this size


DEFAULT_LIMITS = HttpLimits()
