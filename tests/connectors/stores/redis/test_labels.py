"""Labels, recency and erasure on real servers."""

import asyncio
import re
from contextlib import aclosing

import pytest

from asyncllm.connectors.catalog import Selection
from asyncllm.connectors.formats.vllm import VllmFormat
from asyncllm.connectors.formats.vllm_stores import shared_opener
from asyncllm.connectors.registry import open_catalog
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.redis import catalog as redis_catalog
from asyncllm.connectors.stores.redis.names import label_name
from tests.connectors.labelled import ALICE, BOB, client, entries, labels, owned, put_all
from tests.connectors.support import MIB, NAME, SPEC, fetch, key, turns, value
from tests.redis_server import RedisServer, real_redis_cluster


@pytest.fixture
def own():
    with RedisServer() as server:
        yield server


def age(server, name):
    """Make a key look unused for 1,000 seconds."""
    server.ask("RESTORE", name, 0, server.ask("DUMP", name), "REPLACE", "IDLETIME", 1000)


async def test_a_touch_or_a_get_refreshes_object_and_label_and_a_listing_refreshes_no_object(own):
    keys = [owned(0, ALICE), owned(1, ALICE), owned(2, ALICE), key(3)]
    async with client(own.url) as store:
        await put_all(store, keys)
        for name in own.ask("KEYS", "*"):
            age(own, name)
        await store.touch(keys[:1])
        await fetch(store, keys[1])
        await store.contains(keys)
        names = [store._name(each) for each in keys]
    assert [own.ask("OBJECT", "IDLETIME", label_name(name)) < 1000 for name in names[:3]] == [True, True, False]
    await entries(own.url)
    assert [own.ask("OBJECT", "IDLETIME", name) < 1000 for name in names] == [True, True, False, False]


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
def test_an_erasure_misses_nothing_on_a_server_that_has_evicted_labels(own, policy, monkeypatch):
    monkeypatch.setattr(redis_catalog, "TEMPORARY_SECONDS", 0)  # so that every orphan label is old enough to go

    async def run():
        keys = [owned(number, (ALICE, BOB)[number % 2], 20_000) for number in range(600)]
        async with client(own.url) as store:
            await put_all(store, keys)
            before = await labels(own.url)
            assert None in before
            assert own.ask("DBSIZE") < 3 * len(before)  # Labels that have lost their object don't pile up.
            own.ask("CONFIG", "SET", "maxmemory", 0)
            before = await labels(own.url)
            await store.erase({ALICE.tenant})
            assert not any(await store.contains(keys[::2]))
        assert await labels(own.url) == [BOB] * before.count(BOB) != []
        assert own.ask("DBSIZE") == 2 * before.count(BOB)

    room = own.ask("INFO")["used_memory"] + 4 * MIB
    own.ask("CONFIG", "SET", "maxmemory", room, "maxmemory-policy", policy)
    asyncio.run(run())


async def test_an_evicting_server_that_loaded_its_keys_may_have_lost_labels_before(own):
    async with client(own.url) as store:
        await put_all(store, [key(1)])
        own.ask("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        await store.erase({ALICE.tenant})
        assert await labels(own.url) == [None]
        own.ask("CONFIG", "SET", "appendonly", "yes")
        await store.erase({ALICE.tenant})
        assert await labels(own.url) == []


async def test_what_an_interrupted_write_left_is_erased(own):
    async with client(own.url) as store:
        put = asyncio.create_task(put_all(store, [owned(1, ALICE, 8 * MIB)]))
        while own.ask("DBSIZE") < 2:
            await turns(1)
        put.cancel()
        await asyncio.wait([put])
        assert [(entry.label, entry.is_partial) for entry in await entries(own.url)] == [(ALICE, True)]
        await store.erase({ALICE.tenant})
    assert own.ask("DBSIZE") == 0


async def test_a_label_that_is_removed_during_the_write_is_set_again(own):
    async with client(own.url) as store:
        put = asyncio.create_task(put_all(store, [owned(1, ALICE, 8 * MIB)]))
        while not own.ask("DEL", label_name(store._name(key(1)))):
            await turns(1)
        await put
    assert await labels(own.url) == [ALICE]


async def test_an_object_whose_label_was_refused_is_not_kept(own):
    async with client(own.url) as store:
        own.ask("ACL", "SETUSER", "default", "resetkeys", "~asyncllm:*}")
        with pytest.raises(StoreError, match="permission"):
            await put_all(store, [owned(1, ALICE)])
    assert own.ask("DBSIZE") == 0


async def test_a_label_expires_soon_after_its_object(own):
    async with client(f"{own.url}?ttl=1000") as store, client(own.url) as endless:
        await put_all(store, [owned(0, ALICE), owned(1, ALICE, MIB + 1), key(2)])
        await endless.touch([owned(2, ALICE)])
        for name in map(store._name, map(key, range(3))):
            assert 900 < own.ask("TTL", name) < own.ask("TTL", label_name(name)) < 1200


async def test_deleting_everything_spares_what_is_not_ours(own):
    async with client(own.url) as store, client(f"{own.url}/1") as elsewhere:
        await put_all(store, [owned(1, ALICE), key(2), key(3)])
        await put_all(elsewhere, [owned(1, ALICE)])
        name = store._name(key(4))
        own.ask("SET", label_name(store._name(key(2))), b"\xff\x1b[2J")
        own.ask("LPUSH", label_name(store._name(key(3))), "junk")
    alike = [
        "asyncllm:notes",
        f"{name}:mine",
        f"x{name}",
        f"{name}\n",
        name.replace("04}", "}"),
        NAME,
    ]
    for each in (*alike, b"asyncllm:\xff"):
        own.ask("SET", each, "mine")
    own.ask("LPUSH", name, "mine")
    assert await labels(own.url) == [ALICE, None, None]
    async with aclosing(open_catalog(own.url)) as catalog:
        assert len([entry async for entry in catalog.delete(Selection().matches)]) == 3
    assert set(own.ask("KEYS", "*")) == {b"asyncllm:\xff", name.encode(), *map(str.encode, alike)}
    assert own.ask("DBSIZE", db=1) == 2


async def test_a_user_who_may_only_store_and_load_does_so_with_labels(secured):
    keys = [owned(10**7, ALICE), owned(10**7 + 1, ALICE, MIB + 1)]
    async with client(secured.url) as store:
        assert await store.connect() == "Redis, TLS, ttl 600 s"
        await put_all(store, [*keys, key(10**7 + 2)])
        assert await store.touch([*keys, owned(10**7 + 2, BOB)]) == [True] * 3
        assert await fetch(store, keys[1], MIB + 1) == value(0, MIB + 1)
        assert await store.used_bytes() is None
        with pytest.raises(StoreError, match="no permissions to run the 'info'"):
            await store.erase({ALICE.tenant})
    assert (await labels(f"redis://:hunter2@127.0.0.1:{secured.port}/3")).count(ALICE) == 2


async def test_what_connect_says(own, valkey, cluster, secured):
    own.ask("CONFIG", "SET", "maxmemory", "1gb")
    for url, words in [
        (own.url, r"Redis [\d.]+, .* of 1 GiB used, noeviction, so writes fail once it is full"),
        (valkey.url, r"Valkey [\d.]+, .* used, no maxmemory"),
        (cluster.url, r"Redis [\d.]+, a cluster of 3 nodes, .*"),
    ]:
        async with client(url) as store:
            assert re.fullmatch(words, await store.connect())
    own.stop()
    for url, cause in [
        (own.url, f"127.0.0.1:{own.port}"),
        (f"redis://:wrong@127.0.0.1:{secured.port}", "invalid username-password"),
        (cluster.url.partition("?")[0], r"add \?cluster=true"),
    ]:
        async with client(url) as store:
            for call in (store.connect, lambda: store.erase({ALICE.tenant})):
                with pytest.raises(StoreError, match=cause):
                    await call()


async def test_keys_that_are_shared_with_vllm_are_refreshed_and_are_not_ours_to_erase(own):
    chain = VllmFormat(SPEC, "org/model", "sha256_cbor").keys(range(32), None)
    keys = [chain.of(range(start, start + 16)) for start in (0, 16)]
    async with aclosing(shared_opener(own.url, "org/model")(SPEC)) as store:
        assert (await store.connect()).startswith("Redis")
        await store.put(keys[0], value(0))
        for name in (names := own.ask("KEYS", "*")):
            age(own, name)
        assert await store.touch(keys) == [True, False]
        assert [own.ask("OBJECT", "IDLETIME", name) < 1000 for name in names] == [True, True]
        assert (store.keeps_tails, store.can_erase, await entries(own.url)) == (False, False, [])


@pytest.mark.parametrize("where", ["own", "cluster"])
async def test_salted_chunks_written_while_sharing_are_ours_and_unlabelled(request, where):
    server = await asyncio.to_thread(request.getfixturevalue, where)
    format = VllmFormat(SPEC, "org/model", "sha256_cbor")
    theirs, *ours = (format.keys(range(16), salt).of(range(16)) for salt in (None, *"abcde"))
    async with aclosing(open_catalog(server.url)) as catalog, client(server.url) as store:
        _ = [entry async for entry in catalog.delete(Selection().matches)]
        async with aclosing(shared_opener(server.url, "org/model")(SPEC)) as shared:
            await put_all(shared, [theirs, *ours])
            assert await labels(server.url) == [None] * 5
            assert await store.erase({ALICE.tenant}) == 5
            assert len([entry async for entry in catalog.delete(Selection().matches)]) == 5
            assert await shared.contains([theirs, *ours]) == [True] + [False] * 5
        assert await entries(server.url) == []


async def test_a_use_repairs_a_damaged_label(own):
    keys = [owned(number, ALICE) for number in range(4)]
    async with client(own.url) as store:
        await put_all(store, keys)
        for each, damage in zip(keys, ["", "{", "junk", "junk"], strict=True):
            own.ask("SET", label_name(store._name(each)), damage)
        await store.touch(keys[:2])
        await fetch(store, keys[2])
        assert await labels(own.url) == [ALICE] * 3 + [None]
        assert await store.erase({ALICE.tenant}) == 1


@pytest.mark.parametrize(("label", "is_old", "left"), [(BOB, False, [BOB]), (BOB, True, [None]), (ALICE, False, [])])
async def test_a_put_that_lands_during_an_erasure_goes_only_if_it_matches(own, monkeypatch, label, is_old, left):
    async def land_after_the_check(server, commands):
        replies = await run(server, commands)
        if ("EXISTS", name) in commands:
            own.ask("SET", name, "value")
        return replies

    run = redis_catalog._run
    async with client(own.url) as store:
        await put_all(store, [owned(1, label)])
        own.ask("DEL", name := store._name(key(1)))
        monkeypatch.setattr(redis_catalog, "_run", land_after_the_check)
        monkeypatch.setattr(redis_catalog, "TEMPORARY_SECONDS", 0 if is_old else 120)
        await store.erase({ALICE.tenant})
    assert await labels(own.url) == left


async def test_an_object_that_is_labelled_during_an_erasure_is_not_taken_for_anyones(own, monkeypatch):
    async def put_first(*arguments):
        await put_all(store, [owned(1, BOB)])
        return await measure(*arguments)

    measure = redis_catalog._measure
    own.ask("CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru", "appendonly", "yes")
    async with client(own.url) as store:
        await put_all(store, [key(1)])
        monkeypatch.setattr(redis_catalog, "_measure", put_first)
        assert await store.erase({ALICE.tenant}) == 0
    assert await labels(own.url) == [BOB]


def test_an_erasure_covers_the_nodes_that_are_up_and_names_the_one_that_is_down():
    async def run(nodes):
        async with client(f"redis://:hunter2@127.0.0.1:{nodes[0].port}?cluster=true") as store:
            await put_all(store, [owned(number, ALICE) for number in range(30)])
            nodes[1].stop()
            with pytest.raises(StoreError, match=f"127.0.0.1:{nodes[1].port}"):
                await store.erase({ALICE.tenant})
            assert f"127.0.0.1:{nodes[1].port}: it is down" in await store.connect()
            assert await store.used_bytes() is None
        assert [node.ask("DBSIZE", password="hunter2") for node in nodes[::2]] == [0, 0]

    with real_redis_cluster("hunter2", "--cluster-require-full-coverage", "no") as nodes:
        asyncio.run(run(nodes))
