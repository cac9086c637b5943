"""The Redis store on real servers, beyond the contract."""

import asyncio
import logging
import shutil
import ssl
import threading
import traceback
import tracemalloc
from contextlib import aclosing

import pytest

from asyncllm.connectors.registry import open_store, parse_url
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.redis.node import RedisSettings
from asyncllm.connectors.stores.redis.store import RedisStore
from tests.connectors.support import MIB, SPEC, fetch, key, turns, value
from tests.redis_server import RedisServer


def client(url):
    return aclosing(open_store(url, SPEC))


@pytest.fixture
def own():
    """A server for this test alone, which it may stop or reconfigure."""
    with RedisServer() as server:
        yield server


@pytest.mark.parametrize("size", [1000, 2 * MIB + 1])
async def test_the_database_and_the_ttl(own, size):
    for query, lives in [("?ttl=1000", range(900, 1001)), ("", [-1])]:
        async with client(f"{own.url}/5{query}") as store:
            await store.put(key(1), value(1, size))
        (name,) = own.ask("KEYS", "*", db=5)
        assert own.ask("TTL", name, db=5) in lives
    assert own.ask("DBSIZE") == 0


async def test_a_key_of_another_type_is_a_miss_and_is_repaired(own):
    async with client(own.url) as store:
        own.ask("LPUSH", store._name(key(1)), "junk")
        assert await fetch(store, key(1)) is None
        await store.put(key(1), value(1))
        assert await fetch(store, key(1)) == value(1)


async def test_a_put_that_loses_its_temporary_key_leaves_nothing(own):
    async with client(own.url) as store:
        put = asyncio.create_task(store.put(key(1), value(1, 8 * MIB)))
        while not (temporary := own.ask("KEYS", "*")):
            await turns(1)
        assert own.ask("TTL", temporary[0]) > 0
        own.ask("FLUSHALL")
        with pytest.raises(StoreError, match="evicted"):
            await put
    assert own.ask("DBSIZE") == 0


async def test_a_full_server_refuses_puts_and_serves_gets(own):
    async with client(own.url) as store:
        await store.put(key(1), value(1))
        own.ask("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            await store.put(key(2), value(2))
        assert await fetch(store, key(1)) == value(1)


async def test_a_restart_loses_no_call_and_an_outage_is_an_error(own):
    async with client(own.url) as store:
        await store.put(key(1), value(1))
        own.stop()
        own.start()
        assert await store.contains([key(1)]) == [False]
        own.stop()
        with pytest.raises(StoreError, match=f"127.0.0.1:{own.port}"):
            await store.put(key(1), value(1))
        own.start()
        await store.put(key(1), value(1))


async def test_a_stall_meets_the_deadline_and_its_late_reply_is_not_used(own):
    async with aclosing(RedisStore(RedisSettings("127.0.0.1", own.port), SPEC, timeout=0.5)) as store:
        for number in (1, 2):
            await store.put(key(number), value(number))
        own.process.suspend()
        with pytest.raises(StoreError, match=r"stalled for 0\.5 s"):
            await asyncio.wait_for(fetch(store, key(1)), 10)
        own.process.resume()
        assert await fetch(store, key(2)) == value(2)


async def test_closing_fails_the_calls_under_way(own):
    store = RedisStore(RedisSettings("127.0.0.1", own.port), SPEC, timeout=100)
    own.process.suspend()
    gets = asyncio.gather(*(fetch(store, key(1)) for _ in range(6)), return_exceptions=True)
    await turns(50)
    await asyncio.wait_for(store.aclose(), 10)
    assert all(isinstance(error, StoreError) and "closed" in str(error) for error in await asyncio.wait_for(gets, 10))


async def test_only_a_slice_is_in_memory_at_a_time(own):
    sent, received = value(1, 32 * MIB), memoryview(bytearray(32 * MIB))
    async with client(own.url) as store:
        tracemalloc.start()
        await store.put(key(1), sent)
        assert await store.get(key(1), received)
        assert await fetch(store, key(1)) is None
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert received.obj == sent.obj
    assert peak < 12 * MIB


async def test_a_password_from_the_environment(secured, monkeypatch):
    url = f"redis://127.0.0.1:{secured.port}?password_env=KV_PASSWORD"
    with pytest.raises(ValueError, match="empty or not set"):
        parse_url(url)
    monkeypatch.setenv("KV_PASSWORD", "hunter2\n")
    async with client(url) as store:
        assert await store.contains([key(10**6)]) == [False]


async def refusal(url, caplog):
    """Returns the error of a first call, after checking that the password shows in no error, log or repr."""
    with caplog.at_level(logging.DEBUG):
        async with client(url) as store:
            with pytest.raises(StoreError) as caught:
                await store.contains([key(1)])
    shown = [*traceback.format_exception(caught.value), caplog.text, repr(parse_url(url)), repr(vars(store))]
    assert "hunter" not in "".join(shown)
    return str(caught.value)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("redis://127.0.0.1:{0.port}", "Authentication required"),
        ("redis://:hunter3@127.0.0.1:{0.port}", "invalid username-password"),
        ("redis://alice:hunter2@127.0.0.1:{0.port}", "invalid username-password"),
        ("redis://:hunter2@127.0.0.1:{0.port}/99", "out of range"),
        ("redis://:hunter2@127.0.0.1:{0.port}?cluster=true", "cluster support disabled"),
        ("rediss://:hunter2@127.0.0.1:{0.tls_port}", "certificate verify failed"),
        ("rediss://:hunter2@localhost:{0.tls_port}?ca_file={0.certificate}", "mismatch"),
        ("rediss://:hunter2@127.0.0.1:{0.tls_port}?ca_file={0.certificate}.gone", "No such file"),
    ],
)
async def test_a_refusal_names_its_cause_and_no_password(secured, caplog, form, cause):
    assert cause in await refusal(form.format(secured), caplog)


async def test_a_password_that_the_server_echoes_is_not_shown(caplog):
    with RedisServer("--rename-command", "AUTH", "") as server:
        assert "unknown command" in await refusal(f"redis://:{'hunter2' * 30}@127.0.0.1:{server.port}", caplog)


async def test_certificates_are_loaded_once_and_off_the_loop(secured, tmp_path, monkeypatch):
    threads, make = [], ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", lambda: threads.append(threading.current_thread()) or make())
    unseen = shutil.copy(secured.certificate, tmp_path)
    async with client(secured.url.replace(str(secured.certificate), unseen)) as store:
        await asyncio.gather(*(fetch(store, key(number)) for number in range(4)))
    assert len(threads) == 1
    assert threading.current_thread() not in threads
