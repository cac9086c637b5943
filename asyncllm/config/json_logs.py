"""Writes the log as one JSON object a line, including what libraries print and what Python would show on a crash."""

import io
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TextIO

# The attributes of a record that become fields. A caller sets them with `extra`.
FIELDS = ("request_id", "method", "path", "status", "seconds")

_LINE_START = '{"time": "'
_LEVEL_IN_TEXT = re.compile(r"\b(WARNING|ERROR|CRITICAL)\b|^(error):")
_COLORS = re.compile(r"\x1b\[[\d;]*m")

logger = logging.getLogger(__name__)


class JsonFormatter(logging.Formatter):
    def __init__(self, fixed_fields: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._fixed_fields = fixed_fields or {}

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **self._fixed_fields,
            **{name: getattr(record, name) for name in FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_as_json(fixed_fields: Mapping[str, str]) -> None:
    """Takes over the process's logging, and its standard output and error. `fixed_fields` go in every line."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(fixed_fields))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.stdout, sys.stderr = _PrintedLines("stdout", handler), _PrintedLines("stderr", handler)
    sys.excepthook = lambda _, error, __: logger.critical("The process has failed", exc_info=error)
    threading.excepthook = lambda failure: logger.error("A thread has failed", exc_info=failure.exc_value)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # else Ray puts its own text before each line of a replica


class _PrintedLines(io.TextIOBase):
    """Stands in for a standard stream, and makes a record of each line that is written to it."""

    encoding = "utf-8"

    def __init__(self, name: str, handler: "logging.StreamHandler[TextIO]") -> None:
        self._name = name
        self._handler = handler
        self._unfinished = threading.local()  # `print` writes a line and its end apart, and threads may interleave

    def write(self, text: str) -> int:
        *lines, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).split("\n")
        for line in filter(str.strip, lines):
            if line.startswith(_LINE_START):  # Ray prints the replicas' lines, which are JSON already
                self._handler.stream.write(f"{line}\n")
                self._handler.flush()
            else:
                line = _COLORS.sub("", line)
                level = found[0].rstrip(":").upper() if (found := _LEVEL_IN_TEXT.search(line)) else "INFO"
                self._handler.handle(logging.makeLogRecord({"name": self._name, "levelname": level, "msg": line}))
        return len(text)

    def fileno(self) -> int:
        return self._handler.stream.fileno()
