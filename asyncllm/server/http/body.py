"""From a request's bytes to its struct. Size and shape are bounded first: parsing is one call, and can't pause."""

import re
from array import array
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.time_slices import in_turns, pause
from asyncllm.server.openai.requests import ModelRequest
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import invalid

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 128
MAX_VALUES = 2**21
MAX_CONTAINERS_AND_KEYS = 2**18  # each costs the parser many times what a token id does
SLICE_BYTES = 2**15
LARGE_BYTES = 2**18  # from here on, decoding and converting each get a turn of their own

# A body may fall this far behind the slowest rate, and pause for this long.
PATIENCE_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 2**14

# Estimates of memory, for the budget.
REQUEST_BYTES = 2**15  # a connection and its tasks
VALUE_BYTES = 48
CONTAINER_BYTES = 160
RENDERED_COPIES = 2
TOKEN_BYTES = 16  # for each byte of text, which is at most one token

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

Body = TypeVar("Body", bound=msgspec.Struct)


class Shape(NamedTuple):
    values: int
    containers_and_keys: int


async def read_body(request: Request, kind: type[Body]) -> Body:
    headers = request.headers
    # Any web page may post a form or plain text to any address. For JSON, its browser must first ask.
    if "origin" in headers and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "A request from a web page needs 'Content-Type: application/json'")
    text = await receive_body(request)
    await _reserve(text, await check_shape(text))
    if large := len(text) > LARGE_BYTES:
        await pause()
    try:
        given = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise VLLMValidationError(f"The body must be a JSON object: {error}") from None
    if large:
        await pause()
    if issubclass(kind, ModelRequest):
        kind.check_fields(given)
    given |= _header_fields(request)
    # Null means "the default", except that a null max_tokens fills the context.
    known = given.keys() & kind.__struct_fields__
    fields = {name: given[name] for name in known if given[name] is not None or name == "max_tokens"}
    try:
        return msgspec.convert(fields, kind, strict=False)  # vLLM takes 20.0 or "20" for 20
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise VLLMValidationError(str(error), parameter=field[1] if field else None) from None


async def check_shape(text: bytes) -> Shape:
    """Counts the punctuation that is outside strings."""
    depth = commas = containers_and_keys = 0
    in_string = escaped = False
    async for start in in_turns(range(0, len(text), SLICE_BYTES)):
        plain = text[start + escaped : start + SLICE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = plain.endswith(b"\\")
        between_quotes = plain.translate(None, _NOT_MARKS).split(b'"')
        marks = b"".join(between_quotes[in_string::2])
        in_string ^= len(between_quotes) % 2 == 0
        steps = marks.translate(_DEPTH_STEPS, b",:")
        depths = list(accumulate(array("b", steps), initial=depth))
        depth = depths[-1]
        commas += marks.count(b",")
        containers_and_keys += steps.count(1) + marks.count(b":")
        if max(depths) > MAX_DEPTH:
            raise VLLMValidationError(f"The body is nested more than {MAX_DEPTH} deep")
        if commas >= MAX_VALUES:
            raise _too_large(f"{MAX_VALUES} JSON values")
        if containers_and_keys > MAX_CONTAINERS_AND_KEYS:
            raise _too_large(f"{MAX_CONTAINERS_AND_KEYS} JSON arrays, objects and keys")
    return Shape(commas + 1, containers_and_keys)


async def _reserve(text: bytes, shape: Shape) -> None:
    """Waits for the memory to parse the body, and to render and tokenize its texts."""
    # One character outside ASCII can make Python store a whole string at four bytes a character, beside its UTF-8.
    strings = len(text) * (1 if text.isascii() and b"\\u" not in text else 5)
    charge = current_charge.get()
    parsed = strings + VALUE_BYTES * shape.values + CONTAINER_BYTES * shape.containers_and_keys
    charge.body_size += parsed
    await charge.reserve(charge.body_size + RENDERED_COPIES * parsed + TOKEN_BYTES * len(text))
    charge.end_receiving()


async def receive_body(request: Request) -> bytes:
    """Its bytes are charged as they come, so that a client that only announces a body takes no room."""
    headers = request.headers
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large(f"{MAX_BODY_BYTES} bytes")
    chunks, size, charge = [], 0, current_charge.get()  # one growing buffer would leave holes in the heap
    charge.body_size = REQUEST_BYTES + sum(CONTAINER_BYTES + len(name) + len(value) for name, value in headers.raw)
    charge.resize(charge.body_size)
    try:
        with anyio.fail_after(PATIENCE_SECONDS) as sending:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    raise _too_large(f"{MAX_BODY_BYTES} bytes")
                charge.receive(len(chunk) + VALUE_BYTES)
                chunks.append(chunk)
                earned = sending.deadline + len(chunk) / SLOWEST_BYTES_A_SECOND
                sending.deadline = min(earned, anyio.current_time() + PATIENCE_SECONDS)
    except ClientDisconnect:
        raise HTTPException(400, "The client left before it had sent the body") from None
    except TimeoutError:
        raise HTTPException(408, "The body came too slowly", {"Connection": "close"}) from None
    return b"".join(chunks)


def _header_fields(request: Request) -> dict[str, object]:
    """The fields that a router can set without rewriting the body."""
    fields: dict[str, object] = {}
    if request_id := request.headers.get("x-request-id"):
        fields["request_id"] = request_id
    if priority := request.headers.get("x-vllm-priority"):
        try:
            fields["priority"] = int(priority)
        except ValueError:
            raise invalid("X-Vllm-Priority", "an integer", priority) from None
    return fields


def _too_large(limit: str) -> HTTPException:
    return HTTPException(413, f"The body is over the limit of {limit}")
