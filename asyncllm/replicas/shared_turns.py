"""One store of responses for all the replicas, in a Ray actor, so that any of them can continue any response."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import ray
from ray.exceptions import RayError

from asyncllm.chat.turn_store import MemoryTurnStore, Turn
from asyncllm.server.http.admission import unavailable

logger = logging.getLogger(__name__)

current_route: ContextVar[str] = ContextVar("current_route", default="")  # what the router saw of this request


class SharedTurnStore:
    """A `TurnStore` that can be sent to other processes."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def put(self, turn_id: str, turn: Turn) -> None:
        try:
            await self._actor.put.remote(turn_id, turn._replace(route=current_route.get()))
        except RayError as error:  # the answer is sound, so the client still gets it
            logger.warning("A response could not be stored: %s", type(error).__name__)

    async def get(self, turn_id: str) -> Turn | None:
        with _or_unavailable():
            turn: Turn | None = await self._actor.get.remote(turn_id)
        return turn

    async def route(self, turn_id: str) -> str | None:
        """Fetches only this field. The whole turn may be megabytes, which the request's memory charge lacks."""
        with _or_unavailable():
            route: str | None = await self._actor.route.remote(turn_id)
        return route

    async def history(self, turn_id: str) -> list[Turn]:
        with _or_unavailable():
            return list(await self._actor.history.remote(turn_id))

    async def delete(self, turn_id: str) -> bool:
        with _or_unavailable():
            return bool(await self._actor.delete.remote(turn_id))


@contextmanager
def share_turns(capacity: int) -> Iterator[SharedTurnStore]:
    """If the actor dies, Ray starts an empty one."""
    actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(MemoryTurnStore)
    actor = actor_class.remote(capacity)
    try:
        yield SharedTurnStore(actor)
    finally:
        ray.kill(actor)


@contextmanager
def _or_unavailable() -> Iterator[None]:
    try:
        yield
    except RayError:
        raise unavailable("The store of responses is restarting") from None
