"""Stores responses, and brings back what `previous_response_id` and item references stand for."""

import hashlib
import re
import reprlib
import secrets
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException

from asyncllm.chat.turn_store import Turn, TurnStore
from asyncllm.server.api.fields import Json
from asyncllm.server.http.body import MAX_BODY_BYTES, parse_object
from asyncllm.server.http.time_slices import in_turns
from asyncllm.server.responses.request import ResponsesRequest
from asyncllm.types.errors import VLLMValidationError

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})(\d{1,9})")
_GONE = "It was not stored, has been evicted or deleted, or had another cache_salt. Send the whole conversation"


def new_response_id() -> str:
    """Whoever has the id can read the conversation, so it is random, and never made from the request's own id."""
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id names its response, so that a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


class History:
    """One request's view of the store."""

    def __init__(self, store: TurnStore, request: ResponsesRequest) -> None:
        self._store = store
        self._request = request
        # A turn can be continued only under its own salt. Otherwise one tenant's text would be cached as another's.
        self._tenant = hashlib.sha256(msgspec.json.encode(request.cache_salt)).digest()
        self._own_items: list[Json] = []
        self._bytes_left = MAX_BODY_BYTES

    async def read_items(self) -> list[Json]:
        """The whole conversation. What comes from the store has the limits of a body, and is charged like one."""
        self._own_items = await self._with_references(self._request.items())
        return [*await self._earlier_items(), *self._own_items]

    async def save(self, response_id: str, response: Mapping[str, object]) -> None:
        if self._request.store:
            own, output, whole = map(msgspec.json.encode, (self._own_items, response["output"], response))
            turn = Turn(self._request.previous_response_id, self._tenant, own, output, whole)
            await self._store.put(response_id, turn)

    async def _earlier_items(self) -> list[Json]:
        if (previous := self._request.previous_response_id) is None:
            return []
        turns = await self._store.history(previous)
        if not turns or turns[-1].tenant != self._tenant:
            message = f"The previous response {reprlib.repr(previous)} is not found. {_GONE}"
            raise VLLMValidationError(message, parameter="previous_response_id")
        items: list[msgspec.Raw] = []
        async for turn in in_turns(turns):
            items += [*_split(turn.input), *_split(turn.output)]
        return await self._parse(items)

    async def _with_references(self, items: list[Json]) -> list[Json]:
        found: dict[int, msgspec.Raw] = {}
        outputs: dict[str, list[msgspec.Raw]] = {}  # by response, so that each is fetched once
        async for place, item in in_turns(enumerate(items)):
            if _is_reference(item):
                parts = _ITEM_ID.fullmatch(str(item.get("id")))
                response_id, index = (f"resp_{parts[1]}", int(parts[2])) if parts else ("", 0)
                if response_id not in outputs:
                    turn = await self._store.get(response_id)
                    outputs[response_id] = _split(turn.output) if turn and turn.tenant == self._tenant else []
                if index >= len(outputs[response_id]):
                    message = f"The item {reprlib.repr(item.get('id'))} is not found. {_GONE}"
                    raise VLLMValidationError(message, parameter="input")
                found[place] = outputs[response_id][index]
        parsed = dict(zip(found, await self._parse([*found.values()]), strict=True)) if found else {}
        return [parsed.get(place, item) for place, item in enumerate(items)]

    async def _parse(self, items: list[msgspec.Raw]) -> list[Json]:
        self._bytes_left -= sum(map(len, items))
        if self._bytes_left < 0:  # a few references to a large item must not grow into gigabytes
            raise HTTPException(413, f"The stored items of this request are over the limit of {MAX_BODY_BYTES} bytes")
        parsed: list[Json] = (await parse_object(msgspec.json.encode({"items": items})))["items"]
        return parsed


def _is_reference(item: Json) -> bool:
    """The type of a reference may be left out or null, and so may that of a message."""
    return item.get("type") == "item_reference" or (item.get("type") is None and item.keys() - {"type"} == {"id"})


def _split(items: bytes) -> list[msgspec.Raw]:
    return msgspec.json.decode(items, type=list[msgspec.Raw])
