"""The `Catalog` of Redis. It scans each node in small batches, so that the server goes on serving its other clients.

A full server evicts keys one at a time, by an estimate of their age, so it may evict a label and keep the object. No
index would be safe from that either, since an index is one more key. So on a server that has evicted anything, an
object with no label may be anyone's, and it is deleted along with any tenant or model.
"""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from asyncllm.connectors.catalog import Entry, Selection
from asyncllm.connectors.label_record import MAX_BYTES, LabelRecord
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.redis.cluster import RedisCluster
from asyncllm.connectors.stores.redis.names import PATTERN, label_name, object_of
from asyncllm.connectors.stores.redis.node import Command, RedisNode, checked

_SCAN_COUNT = 256


class _Key(NamedTuple):
    name: str
    object: str  # the name of the object that it is, labels or will become

    @property
    def is_label(self) -> bool:
        return self.name == label_name(self.object)


class RedisCatalog:
    """If nodes of a cluster are down, it covers the others, and then raises an error that names them."""

    def __init__(self, server: RedisNode | RedisCluster) -> None:
        self._server = server

    def entries(self) -> AsyncIterator[Entry]:
        return self._on_every_node(None)

    def delete(self, selection: Selection) -> AsyncIterator[Entry]:
        return self._on_every_node(selection)

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _on_every_node(self, doomed: Selection | None) -> AsyncIterator[Entry]:
        errors = []
        for node in await self._server.primaries():
            try:
                async for keys in _scan(node):
                    entries = await _read_entries(node, [key for key in keys if not key.is_label])
                    if doomed is not None:
                        entries = {key: entry for key, entry in entries.items() if doomed.matches(entry)}
                        await _delete(node, list(entries), labels=[key for key in keys if key.is_label])
                    for entry in entries.values():
                        yield entry
            except StoreError as error:
                errors.append(str(error))
        if errors:
            raise StoreError("; ".join(errors))


async def _scan(node: RedisNode) -> AsyncIterator[list[_Key]]:
    cursor, seen = 0, set[bytes]()  # SCAN may return a key twice
    while True:
        cursor, names = await node.command("SCAN", cursor, "MATCH", PATTERN, "COUNT", _SCAN_COUNT, "TYPE", "string")
        yield [_Key(name.decode(), owner) for name in set(names) - seen if (owner := object_of(name))]
        seen.update(names)
        if not cursor:
            return


async def _read_entries(node: RedisNode, keys: Sequence[_Key]) -> dict[_Key, Entry]:
    """A label has its object's size, because STRLEN would count as a use of the object."""
    replies = await node.pipeline([("GETRANGE", label_name(key.object), 0, MAX_BYTES - 1) for key in keys])
    entries, unlabelled = {}, []
    for key, reply in zip(keys, replies, strict=True):
        is_other_type = isinstance(reply, StoreError) and "WRONGTYPE" in str(reply)
        if record := None if is_other_type else LabelRecord.parse(checked(reply)):
            entries[key] = Entry(record.size, record, is_partial=key.name != key.object)
        else:
            unlabelled.append(key)
    return entries | await _read_unlabelled(node, unlabelled) if unlabelled else entries


async def _read_unlabelled(node: RedisNode, keys: Sequence[_Key]) -> dict[_Key, Entry]:
    # NO-TOUCH keeps STRLEN from counting as a use. A server before 7.2 refuses it, and an LFU server refuses IDLETIME.
    commands: list[Command] = [("CLIENT", "NO-TOUCH", "ON")]
    for key in keys:
        commands += [("OBJECT", "IDLETIME", key.name), ("STRLEN", key.name)]
    _, *replies, _ = await node.pipeline([*commands, ("CLIENT", "NO-TOUCH", "OFF")])
    has_evicted, now = _may_have_evicted(await node.command("INFO")), time.time()
    entries = {}
    for key, idle, size in zip(keys, replies[::2], replies[1::2], strict=True):
        if checked(size):  # Otherwise it has gone since the scan.
            is_partial, last_used = key.name != key.object, now - idle if isinstance(idle, int) else None
            entries[key] = Entry(size, None, last_used, is_partial, may_have_lost_label=has_evicted or is_partial)
    return entries


def _may_have_evicted(info: dict[str, Any]) -> bool:
    """The count of evictions starts again at 0 on a server that has loaded its keys from a file or from a primary."""
    evicts = info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction"
    has_inherited = info.get("rdb_last_load_keys_loaded") or info.get("aof_enabled")
    was_replica = info.get("second_repl_offset", -1) != -1
    return bool(info.get("evicted_keys") or (evicts and (has_inherited or was_replica)))


async def _delete(node: RedisNode, doomed: Sequence[_Key], labels: Sequence[_Key]) -> None:
    """Labels that have lost their object go too.

    An object and its label always go in one command. Otherwise a write in between could leave an object with no label.
    """
    exists = await node.pipeline([("EXISTS", key.object) for key in labels])
    orphans = [key for key, reply in zip(labels, exists, strict=True) if not checked(reply)]
    commands: list[Command] = [("UNLINK", key.name) for key in doomed if key.name != key.object]
    commands += [("UNLINK", key.object, label_name(key.object)) for key in doomed if key.name == key.object]
    commands += [("UNLINK", key.object, key.name) for key in orphans]
    for reply in await node.pipeline(commands):
        checked(reply)
