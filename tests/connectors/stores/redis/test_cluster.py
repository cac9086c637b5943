"""The Redis store on a real cluster."""

import asyncio
from contextlib import aclosing

import pytest
from redis.crc import key_slot

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import PartialOutageError, StoreError
from asyncllm.connectors.stores.redis.cluster import NODE_SECONDS
from asyncllm.connectors.tiers.tier import TierLimits
from tests import redis_server
from tests.connectors.support import SPEC, fetch, key, value
from tests.redis_server import real_redis_cluster


def client(url):
    return aclosing(open_store(url, SPEC))


async def test_a_cluster_spreads_chunks_and_is_recognised(cluster):
    before = [node.ask("DBSIZE", password="hunter2") for node in cluster.nodes]
    keys = [value(id(before) + number, 32).obj for number in range(60)]
    async with client(cluster.url) as store:
        for each in keys:
            await store.put(each, value(1))
    assert all(node.ask("DBSIZE", password="hunter2") > size for node, size in zip(cluster.nodes, before, strict=True))
    async with client(cluster.url.partition("?")[0]) as store:
        with pytest.raises(StoreError, match=r"add \?cluster=true"):
            await store.contains(keys)


@pytest.mark.parametrize("fault", ["dead", "stalled"])
def test_a_cluster_s_bad_node_costs_only_its_own_chunks_and_one_warning(fault, caplog):
    async def run(nodes):
        keys = [value(number, 32).obj for number in range(30)]
        async with client(f"redis://:hunter2@127.0.0.1:{nodes[0].port}?cluster=true") as store:
            for each in keys:
                await store.put(each, value(1))
            lost = b" ".join(nodes[1].ask("KEYS", "*", password="hunter2")).decode()
            kept = [each.hex() not in lost for each in keys]
            nodes[1].stop() if fault == "dead" else nodes[1].process.suspend()
            async with asyncio.timeout(TierLimits().call_seconds):
                assert await store.contains(keys) == kept
            # Now that the node is known to be down, no call waits for it: 20 waits would take far longer.
            async with asyncio.timeout(5 * NODE_SECONDS):
                for _ in range(20):
                    assert await store.contains(keys) == kept
                    assert await fetch(store, keys[kept.index(True)]) == value(1)
                    with pytest.raises(PartialOutageError):
                        await store.put(keys[kept.index(False)], value(1))
            if fault == "stalled":
                nodes[1].process.resume()
                async with asyncio.timeout(30):
                    while not all(await store.contains(keys)):
                        pass

    with real_redis_cluster("hunter2", "--cluster-require-full-coverage", "no") as nodes:
        asyncio.run(run(nodes))
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_key_whose_slot_has_moved_is_followed():
    async def run(nodes):
        async with client(f"redis://:hunter2@127.0.0.1:{nodes[0].port}?cluster=true") as store:
            assert await store.contains([key(1)]) == [False]
            slot = key_slot(store._name(key(1)).encode())
            target = nodes[(slot * 3 // redis_server.SLOTS + 1) % 3]
            for node in (target, *nodes):
                owner = target.ask("CLUSTER", "MYID", password="hunter2")
                node.ask("CLUSTER", "SETSLOT", slot, "NODE", owner, password="hunter2")
            await store.put(key(1), value(1))
            assert target.ask("DBSIZE", password="hunter2") == 1

    with real_redis_cluster("hunter2") as nodes:
        asyncio.run(run(nodes))
