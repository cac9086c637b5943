"""Logs why requests were refused, within a rate that no client can raise."""

import logging
import time
from collections.abc import Mapping

from asyncllm.config.logs import REFUSALS_LOGGER
from asyncllm.server.http.error_shapes import Failure
from asyncllm.server.http.redaction import redact_message

logger = logging.getLogger(REFUSALS_LOGGER)

WINDOW_SECONDS = 10.0
LINES_A_WINDOW = 100


def reason_for(failure: Failure) -> str:
    reason, parameter = redact_message(failure.message), redact_message(failure.parameter or "")
    return f"{failure.kind}: {reason}" + f" (param {parameter})" * (parameter not in reason)


class RefusalLog:
    def __init__(self) -> None:
        self._window_ends_at = 0.0
        self._in_window = 0

    def has_room(self) -> bool:
        """Counts a refusal, and says whether it may be written. Ask first, so that a flood costs no formatting."""
        if (now := time.monotonic()) >= self._window_ends_at:
            if self._in_window > LINES_A_WINDOW:
                logger.info("%d refusals were not logged", self._in_window - LINES_A_WINDOW)
            self._window_ends_at, self._in_window = now + WINDOW_SECONDS, 0
        self._in_window += 1
        if self._in_window == LINES_A_WINDOW + 1:
            logger.info("Over %d refusals in %.0f s: the rest are only counted", LINES_A_WINDOW, WINDOW_SECONDS)
        return self._in_window <= LINES_A_WINDOW and logger.isEnabledFor(logging.INFO)

    def write(self, line: str, fields: Mapping[str, object]) -> None:
        logger.info("%s", line, extra=fields)
