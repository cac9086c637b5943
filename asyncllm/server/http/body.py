"""Reads a request's body and parses it into a struct.

Parsing is one call that blocks the event loop, so the body's size, depth and number of values are checked before it.
"""

import re
import reprlib
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, TypeVar

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.limits import DEFAULT_LIMITS
from asyncllm.server.http.surrogates import without_lone_surrogates
from asyncllm.server.http.time_slices import in_turns, pause
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import invalid

MAX_BODY_BYTES = 16 * 2**20
LARGE_BYTES = 2**18  # for a body over this size, other requests get a turn before it is decoded and converted
SLOWEST_BYTES_A_SECOND = 2**14

# Estimates of a request's memory, which are charged to the budget.
REQUEST_BYTES = 2**15  # a connection and its tasks
VALUE_BYTES = 48
CONTAINER_BYTES = 160
RENDERED_COPIES = 2  # of the parsed body, while a chat template renders it
TOKEN_BYTES = 16  # for each byte of text, which is at most one token

# Tables for `bytes.translate`. The first deletes all but JSON's punctuation. The second maps opening brackets to +1,
# and closing ones to -1.
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class RequestBody(msgspec.Struct, kw_only=True):
    """The base of every route's body."""

    # A null field takes its default, unless it is listed here.
    nullable: ClassVar[tuple[str, ...]] = ()
    # The fields that may come in the URL's query. If there are any, no other parameter may, and the body is optional.
    query_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def check_fields(cls, given: Mapping[str, Any]) -> None:
        """May refuse the decoded JSON before it is converted. Fields that the struct lacks are then ignored."""

    def parameter_aliases(self) -> dict[str, str]:
        """Maps the engine's name for a parameter to this body's, where they differ. Errors use the latter."""
        return {}

    def chosen_id(self) -> str | None:
        """The id that the client gave to the request, if this body can have one."""
        return None


Body = TypeVar("Body", bound=RequestBody)


class JsonBounds(NamedTuple):
    depth: int = 128
    values: int = 2**21
    containers_and_keys: int = 2**18  # each costs the parser many times what a token id does
    slice_bytes: int = 2**15  # how much is scanned between chances for other requests to run


class JsonCounts(NamedTuple):
    values: int
    containers_and_keys: int


async def read_body(request: Request, kind: type[Body], patience_seconds: float) -> Body:
    headers = request.headers
    # A browser lets any page post a form or plain text to any address, but asks the server (CORS) before posting JSON.
    if "origin" in headers and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "A request from a web page needs 'Content-Type: application/json'")
    text = await receive_body(request, patience_seconds)
    if kind.query_fields and not text:
        text = b"{}"
    given = await parse_object(text)
    kind.check_fields(given)
    if kind.query_fields:
        given |= _query_fields(request, kind.query_fields, given)
    given |= _header_fields(request)
    known = given.keys() & kind.__struct_fields__
    fields = {name: given[name] for name in known if given[name] is not None or name in kind.nullable}
    try:
        return msgspec.convert(fields, kind, strict=False)  # vLLM takes 20.0 or "20" for 20
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        raise VLLMValidationError(str(error), parameter=field[1] if field else None) from None


async def parse_object(text: bytes) -> dict[str, Any]:
    """Parses JSON within the limits of a body, and charges the request for it."""
    await _reserve(text, await check_json_bounds(text, JsonBounds()))
    if large := len(text) > LARGE_BYTES:
        await pause()
    try:
        try:
            given = _decode(text)
        except msgspec.DecodeError:
            given = _decode(await without_lone_surrogates(text))
            if "\ufffd" in str(given.get("cache_salt")):  # replacing could make two tenants' salts the same
                raise invalid("cache_salt", "whole Unicode characters", given["cache_salt"]) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise VLLMValidationError(f"The body must be a JSON object: {error}") from None
    if large:
        await pause()
    return given


async def check_json_bounds(text: bytes, bounds: JsonBounds) -> JsonCounts:
    """Measures JSON without parsing it, by counting the punctuation that is outside its strings."""
    depth = commas = containers_and_keys = 0
    in_string = escaped = False
    async for start in in_turns(range(0, len(text), bounds.slice_bytes)):
        plain = text[start + escaped : start + bounds.slice_bytes].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = plain.endswith(b"\\")
        between_quotes = plain.translate(None, _NOT_MARKS).split(b'"')
        marks = b"".join(between_quotes[in_string::2])
        in_string ^= len(between_quotes) % 2 == 0
        steps = marks.translate(_DEPTH_STEPS, b",:")
        depths = list(accumulate(array("b", steps), initial=depth))
        depth = depths[-1]
        commas += marks.count(b",")
        containers_and_keys += steps.count(1) + marks.count(b":")
        if max(depths) > bounds.depth:
            raise VLLMValidationError(f"The body is nested more than {bounds.depth} deep")
        if commas >= bounds.values:
            raise _too_large(f"{bounds.values} JSON values")
        if containers_and_keys > bounds.containers_and_keys:
            raise _too_large(f"{bounds.containers_and_keys} JSON arrays, objects and keys")
    return JsonCounts(commas + 1, containers_and_keys)


async def _reserve(text: bytes, counts: JsonCounts) -> None:
    """Waits for the memory to parse the body, and to render and tokenize its texts."""
    # One character outside ASCII can make Python store a whole string at four bytes a character, beside its UTF-8.
    strings = len(text) * (1 if text.isascii() and b"\\u" not in text else 5)
    charge = current_charge.get()
    parsed = strings + VALUE_BYTES * counts.values + CONTAINER_BYTES * counts.containers_and_keys
    charge.body_size += parsed
    await charge.reserve(charge.body_size + RENDERED_COPIES * parsed + TOKEN_BYTES * len(text))
    charge.end_receiving()


async def receive_body(request: Request, patience_seconds: float = DEFAULT_LIMITS.body_patience_seconds) -> bytes:
    """Bytes are charged as they arrive, so that a client that only announces a large body takes up no budget."""
    headers = request.headers
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large(f"{MAX_BODY_BYTES} bytes")
    chunks, size, charge = [], 0, current_charge.get()  # one growing buffer would leave holes in the heap
    charge.body_size = REQUEST_BYTES + sum(CONTAINER_BYTES + len(name) + len(value) for name, value in headers.raw)
    charge.resize(charge.body_size)
    try:
        with anyio.fail_after(patience_seconds) as sending:
            async for chunk in request.stream():
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    raise _too_large(f"{MAX_BODY_BYTES} bytes")
                charge.receive(len(chunk) + VALUE_BYTES)
                chunks.append(chunk)
                # Each chunk extends the deadline, but a fast start can't be saved up for a long pause.
                earned = sending.deadline + len(chunk) / SLOWEST_BYTES_A_SECOND
                sending.deadline = min(earned, anyio.current_time() + patience_seconds)
    except ClientDisconnect:
        raise HTTPException(400, "The client left before it had sent the body") from None
    except TimeoutError:
        raise HTTPException(408, "The body came too slowly", {"Connection": "close"}) from None
    return b"".join(chunks)


def _query_fields(request: Request, allowed: Sequence[str], body: Mapping[str, Any]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in allowed:
            raise VLLMValidationError(
                f"The URL takes only {' and '.join(allowed)}, not {reprlib.repr(name)}. Other fields go in a JSON body"
            )
        if name in fields or name in body:
            raise VLLMValidationError(f"{name} is given twice", parameter=name)
        fields[name] = value
    return fields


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
