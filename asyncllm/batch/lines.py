"""Reads the input: one request on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from asyncllm.batch.order import prefix_key
from asyncllm.types.errors import StartupError

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/classify"),
)
MAX_LINE_CHARACTERS = 17 * 2**20  # a little more than the server's limit for a body

CustomId = str | int | None


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    digest: str  # of its text and the model, by which a later run knows that a record is this line's
    custom_id: CustomId
    url: str = ""
    body: bytes = b""
    prefix_key: bytes = b""
    problem: str | None = None  # why it can't be run

    @property
    def record_id(self) -> str:
        return f"batch_req_{self.number}_{self.digest}"


class _Request(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str = "POST"


class _Named(msgspec.Struct):
    custom_id: CustomId = None


def read_lines(path: Path, model: str) -> Iterator[Line]:
    """Blank lines are skipped. Only one line is in memory at a time."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if number == 1 and "\0" in text:
                    raise StartupError(f"{path} is not UTF-8 text. If it is UTF-16, save it as UTF-8")
                data = (
                    text.strip().removeprefix("\ufeff").encode(errors="surrogateescape")
                )  # joined files have more BOMs
                digest = xxhash.xxh3_64_hexdigest(model.encode(errors="surrogateescape") + b"\n" + data)
                if _is_cut(text):
                    while _is_cut(file.readline(MAX_LINE_CHARACTERS)):
                        pass
                    yield Line(number, digest, None, problem=f"it has over {MAX_LINE_CHARACTERS} characters")
                elif data:
                    yield _parse(number, digest, data)
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from None


def _is_cut(text: str) -> bool:
    return len(text) == MAX_LINE_CHARACTERS and not text.endswith("\n")


def _parse(number: int, digest: str, data: bytes) -> Line:
    """The standard library's parser is used because it takes half of a surrogate pair, as the routes do."""
    line = Line(number, digest, None)
    try:
        given = json.loads(data.decode())
        line = line._replace(custom_id=msgspec.convert(given, _Named).custom_id)
        request = msgspec.convert(given, _Request)
        body, key = json.dumps(request.body).encode(), prefix_key(request.body)
    except UnicodeDecodeError as error:
        return line._replace(problem=f"it is not UTF-8: see its byte {error.start + 1}")
    except (ValueError, RecursionError) as error:
        return line._replace(problem=f"it must be a JSON object with custom_id, url and body: {_reason(error)}")
    if request.method.upper() != "POST":
        return line._replace(problem=f"method must be POST, not {request.method!r:.80}")
    if request.url not in ROUTES:
        return line._replace(problem=f"url must be one of {', '.join(ROUTES)}, not {request.url!r:.80}")
    if request.body.get("stream"):
        return line._replace(problem="a batch can't stream: leave out stream")
    return line._replace(url=request.url, body=body, prefix_key=key)


def _reason(error: Exception) -> str:
    """The parser's own message would call every line the first."""
    return f"{error.msg}, in column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
