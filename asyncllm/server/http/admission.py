"""Admission control: limits how many answers the server works on or queues at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from asyncllm.types.errors import VLLMValidationError

RETRY_SECONDS = 1


def unavailable(message: str) -> HTTPException:
    return HTTPException(503, message, {"Retry-After": str(RETRY_SECONDS)})


class Admission:
    """Each answer holds a place in the queue from before tokenizing until it is sent or its client leaves."""

    def __init__(self, places: int) -> None:
        self.requests = 0
        self._places = places
        self._taken = 0

    @contextmanager
    def hold(self, answers: int) -> Iterator[None]:
        limit = f"max_num_queued_reqs is {self._places}"
        if answers > self._places:  # this gets a 400 and not a 503, since a retry would not help
            raise VLLMValidationError(f"The request asks for {answers} answers (prompts times n), and {limit}")
        if self._taken + answers > self._places:
            message = f"The queue is full: {self._taken} answers are open, the request adds {answers}, and {limit}"
            raise unavailable(message)
        self._taken += answers
        self.requests += 1
        try:
            yield
        finally:
            self._taken -= answers
            self.requests -= 1
