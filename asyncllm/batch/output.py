"""The output: one record on each line, appended as its request ends."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

import msgspec

from asyncllm.batch.lines import Line
from asyncllm.types.errors import StartupError

_RECORD_START = b'{"id":"batch_req_'
_RECORD_ID = re.compile(r"batch_req_(\d{1,18})_(\w+)")


class _Record(msgspec.Struct):
    id: str
    error: dict[str, object] | None


class Output:
    def __init__(self, path: Path) -> None:
        """It never overwrites anything. The lock ends with the process, however that ends."""
        self.records = self.errors = 0
        self._path = path
        self._file = path.open("ab")
        self._can_resume = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        try:
            if self._can_resume:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise StartupError(f"another run is writing to {path}") from None

    def resume(self, take_answered: Callable[[int, str], bool]) -> None:
        """Gives `take_answered` each record's line and digest, and drops a last record that a kill has cut short."""
        if not self._can_resume:
            return
        whole = 0
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                start = text[: len(_RECORD_START)].rstrip(b"\0")  # a power cut may leave zeros
                if not text.endswith(b"\n") and _RECORD_START.startswith(start):
                    self._file.truncate(whole)
                elif text.strip():
                    self._take_record(number, text, take_answered)
                whole += len(text)

    def write_response(self, line: Line, status: int, request_id: str, body: bytes, problem: str | None) -> None:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        self._write(line, response, problem and {"code": "request_failed", "message": problem, "line": line.number})

    def write_bad_line(self, line: Line) -> None:
        message = f"Line {line.number} was not run: {line.problem}"
        self._write(line, None, {"code": "invalid_line", "message": message, "line": line.number})

    def close(self) -> None:
        with self._file:
            if self._can_resume:
                os.fsync(self._file)

    def _write(self, line: Line, response: object, error: object) -> None:
        custom_id = msgspec.Raw(json.dumps(line.custom_id))  # only this encoder takes half of a surrogate pair
        record = {"id": line.record_id, "custom_id": custom_id, "response": response, "error": error}
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        self._count(error)

    def _take_record(self, number: int, text: bytes, take_answered: Callable[[int, str], bool]) -> None:
        remedy = "name another output, or delete this one to start again"
        try:
            record = msgspec.convert(json.loads(text), _Record)
        except (ValueError, RecursionError):
            record = _Record("", None)
        if not (found := _RECORD_ID.fullmatch(record.id)) or not text.endswith(b"\n"):
            raise StartupError(f"{self._path} exists, and its line {number} is no record of a batch job: {remedy}")
        if not take_answered(int(found[1]), found[2]):
            raise StartupError(
                f"{self._path} is from another input or model: its line {number} does not answer the input's line "
                f"{found[1]}. Delete that record to run the line again, {remedy}"
            )
        self._count(record.error)

    def _count(self, error: object) -> None:
        self.records += 1
        self.errors += bool(error)
