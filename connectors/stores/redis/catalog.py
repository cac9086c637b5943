"""The `Catalog` of Redis. It scans each node in small batches, so that the server goes on serving its other clients.

A full server evicts keys one at a time, by an estimate of their age, so it may evict a label and keep the object. No
index would be safe from that either, since an index is one more key. So on a server that has evicted anything, an
object with no label may be anyone's, and it is deleted along with any tenant or model.
"""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from asyncllm.connectors.catalog import Entry
from asyncllm.connectors.label_record import MAX_BYTES, LabelRecord
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.redis.cluster import RedisCluster
from asyncllm.connectors.stores.redis.names import PATTERN, label_name, metadata_name, object_of
from asyncllm.connectors.stores.redis.node import Command, RedisNode, checked
from asyncllm.connectors.stores.redis.strings import TEMPORARY_SECONDS, string_or_none

_SCAN_COUNT = 256
_KEYS_PER_PIPELINE = 100  # few enough to be sent at once, since NO-TOUCH holds only for its own connection


def read_label(name: str) -> Command:
    """It counts as a use of the label, and not of the object."""
    return ("GETRANGE", label_name(name), 0, MAX_BYTES - 1)


class _Key(NamedTuple):
    name: str
    object: str  # the name of the object that it is, describes or will become

    @property
    def is_label(self) -> bool:
        return self.name == label_name(self.object)

    @property
    def is_metadata(self) -> bool:
        return self.name == metadata_name(self.object)


class RedisCatalog:
    """If nodes of a cluster are down, it covers the others, and then raises an error that names them."""

    def __init__(self, server: RedisNode | RedisCluster) -> None:
        self._server = server

    def entries(self) -> AsyncIterator[Entry]:
        return self._on_every_node(None)

    def delete(self, is_doomed: Callable[[Entry], bool]) -> AsyncIterator[Entry]:
        return self._on_every_node(is_doomed)

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _on_every_node(self, is_doomed: Callable[[Entry], bool] | None) -> AsyncIterator[Entry]:
        errors = []
        for node in await self._server.primaries():
            try:
                async for keys in _scan(node):
                    entries = await _read_entries(node, [key for key in keys if not (key.is_label or key.is_metadata)])
                    if is_doomed is not None:
                        entries = {key: entry for key, entry in entries.items() if is_doomed(entry)}
                        await self._delete_metadata(list(entries), [key for key in keys if key.is_metadata])
                        await _run(node, [_unlink(key) for key in entries])
                        await _delete_orphans(node, [key for key in keys if key.is_label], is_doomed)
                    for entry in entries.values():
                        yield entry
            except StoreError as error:
                errors.append(str(error))
        if errors:
            raise StoreError("; ".join(errors))

    async def _delete_metadata(self, doomed: Sequence[_Key], metadata: Sequence[_Key]) -> None:
        """That of the doomed shared chunks, and any whose payload has gone. The two may be on different nodes."""
        exists = await _run(self._server, [("EXISTS", key.object) for key in metadata])
        names = [key.name for key, found in zip(metadata, exists, strict=True) if not found]
        names += [name for key in doomed if (name := metadata_name(key.name))]
        await _run(self._server, [("UNLINK", name) for name in names])


async def _scan(node: RedisNode) -> AsyncIterator[list[_Key]]:
    cursor, seen = 0, set[bytes]()  # SCAN may return a key twice
    while True:
        cursor, names = await node.command("SCAN", cursor, "MATCH", PATTERN, "COUNT", _SCAN_COUNT, "TYPE", "string")
        yield [_Key(name.decode(), owner) for name in set(names) - seen if (owner := object_of(name))]
        seen.update(names)
        if not cursor:
            return


async def _read_entries(node: RedisNode, keys: Sequence[_Key]) -> dict[_Key, Entry]:
    labelled = await _read_labelled(node, keys)
    rest = [key for key in keys if key not in labelled]
    unlabelled: dict[_Key, Entry] = {}
    for start in range(0, len(rest), _KEYS_PER_PIPELINE):
        unlabelled |= await _read_unlabelled(node, rest[start : start + _KEYS_PER_PIPELINE])
    # A put or a use may have labelled an object meanwhile. It must not then be taken for one that could be anyone's.
    return labelled | unlabelled | await _read_labelled(node, list(unlabelled))


async def _read_labelled(node: RedisNode, keys: Sequence[_Key]) -> dict[_Key, Entry]:
    """A label has its object's size, because STRLEN would count as a use of the object."""
    keys = [key for key in keys if not metadata_name(key.object)]
    replies = await node.pipeline([read_label(key.object) for key in keys])
    return {
        key: Entry(record.size, record, is_partial=key.name != key.object)
        for key, reply in zip(keys, replies, strict=True)
        if (record := LabelRecord.parse(string_or_none(reply) or b""))
    }


async def _read_unlabelled(node: RedisNode, keys: Sequence[_Key]) -> dict[_Key, Entry]:
    measures = await _measure(node, [key.name for key in keys])
    has_evicted, now = _may_have_evicted(await node.command("INFO")), time.time()
    entries = {}
    for key, (idle, size) in zip(keys, measures, strict=True):
        if checked(size):  # Otherwise it has gone since the scan.
            is_partial, last_used = key.name != key.object, now - idle if isinstance(idle, int) else None
            entries[key] = Entry(size, None, last_used, is_partial, may_have_lost_label=has_evicted or is_partial)
    return entries


async def _measure(node: RedisNode, names: Sequence[str]) -> list[tuple[Any, Any]]:
    """Each key's idle seconds, which are not a number if they can't be known, and its size.

    STRLEN resets the idle time, except under NO-TOUCH, which a server before 7.2 lacks. MEMORY USAGE never does, but it
    includes the server's overhead. With neither we give no idle time, since the next scan would find another.
    """
    touch_again: Command = ("CLIENT", "NO-TOUCH", "OFF")
    no_touch, memory = await node.pipeline([touch_again, ("MEMORY", "USAGE", names[0])])
    idle_times: list[Command] = [("OBJECT", "IDLETIME", name) for name in names]
    lengths: list[Command] = [("STRLEN", name) for name in names]
    if not isinstance(no_touch, StoreError):
        _, *replies, _ = await node.pipeline([("CLIENT", "NO-TOUCH", "ON"), *idle_times, *lengths, touch_again])
    elif not isinstance(memory, StoreError):
        replies = await node.pipeline([*idle_times, *(("MEMORY", "USAGE", name) for name in names)])
    else:
        replies = [None] * len(names) + await node.pipeline(lengths)
    return list(zip(replies[: len(names)], replies[len(names) :], strict=True))


def _may_have_evicted(info: dict[str, Any]) -> bool:
    """The count of evictions starts again at 0 on a server that has loaded its keys from a file or from a primary."""
    evicts = info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction"
    has_inherited = info.get("rdb_last_load_keys_loaded") or info.get("aof_enabled")
    was_replica = info.get("second_repl_offset", -1) != -1
    return bool(info.get("evicted_keys") or (evicts and (has_inherited or was_replica)))


async def _delete_orphans(node: RedisNode, labels: Sequence[_Key], is_doomed: Callable[[Entry], bool]) -> None:
    """Delete labels that have no object. A recent one may be that of a put under way, so it stays unless it is doomed.

    That put may land at any moment. Its object then goes with a doomed label, and never with one that is merely old.
    """
    exists = await _run(node, [("EXISTS", key.object) for key in labels])
    orphans = [key for key, found in zip(labels, exists, strict=True) if not found]
    entries, too_old = await _read_labelled(node, orphans), time.time() - TEMPORARY_SECONDS
    commands: list[Command] = []
    for key in orphans:
        if (entry := entries.get(key)) and entry.label and is_doomed(entry):
            commands.append(("UNLINK", key.object, key.name))
        elif entry is None or (entry.written or 0) < too_old:
            commands.append(("UNLINK", key.name))
    await _run(node, commands)


def _unlink(key: _Key) -> Command:
    """An object and its label go in one command. Otherwise a write in between could leave an object with no label."""
    may_have_label = key.name == key.object and not metadata_name(key.object)
    return ("UNLINK", key.name, *[label_name(key.name)] * may_have_label)


async def _run(server: RedisNode | RedisCluster, commands: Sequence[Command]) -> list[Any]:
    return [checked(reply) for reply in await server.pipeline(commands)]
