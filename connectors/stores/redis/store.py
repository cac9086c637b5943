"""The `ObjectStore` of Redis or Valkey, on one server or a cluster.

An object is one string, and its label is another. The label is written first, expires last, and is used whenever its
object is. A full server can still evict it first; `catalog.py` says how an erasure deals with that.
"""

import time
from collections.abc import Collection, Sequence
from typing import Any

from asyncllm.connectors import chunk
from asyncllm.connectors.catalog import erase_tenants
from asyncllm.connectors.label_record import LabelRecord
from asyncllm.connectors.objects import ObjectKey, ObjectStore, described
from asyncllm.connectors.sizes import format_size
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores.redis.catalog import RedisCatalog, read_label
from asyncllm.connectors.stores.redis.cluster import open_server
from asyncllm.connectors.stores.redis.names import label_name, object_name
from asyncllm.connectors.stores.redis.node import Command, RedisSettings
from asyncllm.connectors.stores.redis.strings import TEMPORARY_SECONDS, RedisStrings, use

_NEVER_EXPIRES = -1  # what TTL answers


class RedisStore(ObjectStore):
    """`timeout` bounds each command, with the connect that it may need."""

    can_erase = True

    def __init__(self, settings: RedisSettings, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._settings, self._spec, self._identity = settings, spec, chunk.identity(spec)
        self._server = open_server(settings, timeout)
        self._strings = RedisStrings(self._server, settings.ttl)

    async def connect(self) -> str:
        nodes = await self._server.info()
        down = [str(info) for info in nodes if isinstance(info, StoreError)]
        if not down:  # This shows that the user may reach our keys.
            await self._strings.look_up([("EXISTS", self._probe_name())])
        settings, known = self._settings, [info for info in nodes if isinstance(info, dict)]
        words = [_product(known[0]) if known else "Redis", *["TLS"] * settings.tls]
        if settings.cluster:
            words.append(f"a cluster of {len(nodes)} nodes")
        if known:
            words += _limits(known)
        return ", ".join([*words, *([f"ttl {settings.ttl} s"] if settings.ttl else []), *down])

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._strings.look_up([("EXISTS", self._name(key)) for key in keys])

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        names = [self._name(key) for key in keys]
        replies = await self._strings.ask([command for name in names for command in (use(name), read_label(name))])
        held, labels = [bool(reply) for reply in replies[::2]], replies[1::2]
        await self._add_missing_labels([(key, labels[index]) for index, key in enumerate(keys) if held[index]])
        return held

    async def get(self, key: bytes, into: memoryview) -> bool:
        name = self._name(key)
        replies = await self._strings.read(name, into.cast("B"), beside=[read_label(name)])
        if replies:
            await self._add_missing_labels([(key, replies[0])])
        return replies is not None

    async def put(self, key: bytes, value: memoryview) -> None:
        name, ttl, value = self._name(key), self._settings.ttl, value.cast("B")
        if (wanted := described(key, self._spec)).label is None:
            return await self._strings.write(name, value)
        label = self._set_label(wanted, len(value), ttl)
        # If this write is cut short, the value that it was to replace must not outlive the new label.
        expire: list[Command] = [("EXPIRE", name, ttl)] if ttl else []
        # The label is set again at the end, since an erasure may have removed it while the value was on its way.
        await self._strings.write(name, value, before=[*expire, label], after=[label])

    async def used_bytes(self) -> int | None:
        """The memory that the server uses, which is what `maxmemory` caps. It includes keys that are not ours."""
        nodes = await self._server.info("memory")
        used = [info.get("used_memory") if isinstance(info, dict) else None for info in nodes]
        return None if None in used else sum(filter(None, used))

    async def erase(self, tenants: Collection[str]) -> int:
        return await erase_tenants(RedisCatalog(self._server), tenants)

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        await self._server.aclose()

    def _name(self, key: bytes) -> str:
        return object_name(self._identity, key)

    def _probe_name(self) -> str:
        return self._name(bytes(32))

    def _set_label(self, key: ObjectKey, size: int, ttl: int | None) -> Command:
        record = LabelRecord.of(key, size, time.time()).pack()
        return ("SET", label_name(self._name(key)), record, *(("EX", ttl + TEMPORARY_SECONDS) if ttl else ()))

    async def _add_missing_labels(self, found: Sequence[tuple[bytes, object]]) -> None:
        """Takes keys, each with what `read_label` gave, and labels those whose label is absent or damaged.

        It is not an error if the server is full, or the user may not run TTL.
        """
        if labelled := [
            key for key, reply in found if isinstance(key, ObjectKey) and key.label and not _is_label(reply)
        ]:
            ttls = await self._server.pipeline([("TTL", self._name(key)) for key in labelled])
            await self._server.pipeline(
                [
                    self._set_label(key, key.size, None if ttl == _NEVER_EXPIRES else ttl + 1)
                    for key, ttl in zip(labelled, ttls, strict=True)
                    if isinstance(ttl, int) and ttl >= _NEVER_EXPIRES
                ]
            )


def _is_label(reply: object) -> bool:
    record = LabelRecord.parse(reply) if isinstance(reply, bytes) else None
    return record is not None and record.label is not None


def _product(info: dict[str, Any]) -> str:
    if "valkey_version" in info:
        return f"Valkey {info['valkey_version']}"
    return f"Redis {info.get('redis_version', '')}".strip()


def _limits(nodes: list[dict[str, Any]]) -> list[str]:
    used, cap = (sum(info.get(field, 0) for info in nodes) for field in ("used_memory", "maxmemory"))
    if not cap:
        words = [f"{format_size(used)} used", "no maxmemory"]
    else:
        policy = nodes[0].get("maxmemory_policy")
        when_full = "noeviction, so writes fail once it is full" if policy == "noeviction" else str(policy)
        words = [f"{format_size(used)} of {format_size(cap)} used", when_full]
    return words + ["a read-only replica"] * bool(nodes[0].get("slave_read_only"))
