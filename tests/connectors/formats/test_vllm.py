"""Sharing chunks with LMCache's own clients, through the real servers."""

import asyncio
import random
from contextlib import aclosing
from functools import partial

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.connectors.chunk import TRAILER_SIZE, payload_size
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.formats.vllm import VllmFormat
from asyncllm.connectors.store import ChunkSpec, StoreError
from tests.connectors.support import fresh_spec
from tests.engine.helpers import bits, run
from tests.lmcache_server import real_client
from tests.oracle import load_transformers

SEED = "7"
SPEC = ChunkSpec("weights", "bfloat16", (2, 2, 64, 128))  # the tiny model's shape, with `real_zmq`'s chunk size
LARGE = SPEC._replace(shape=(2, 5, 64, 1024))  # takes several Redis commands


@pytest.fixture(autouse=True)
def _seed(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", SEED)


@pytest.fixture(scope="module")
def clients():
    with real_client("0.5.6", SEED) as connector, real_client("0.5.7.post1", SEED) as separate:
        yield {"real_tcp": connector, "redis": connector, "real_zmq": separate}


@pytest.fixture(params=["real_tcp", "redis", "real_zmq"])
def name(request):
    return request.param


@pytest.fixture
def server(request, name):
    return request.getfixturevalue(name)


@pytest.fixture
def tokens():
    """Each test gets other tokens, because the tests share their servers."""
    return random.Random(fresh_spec().model).choices(range(3, 259), k=3 * 64 + 20)


@pytest.fixture
def lmcache(clients, name, server, tokens):
    return partial(clients[name], url=server.url, model="org/model", tokens=tokens, dtype=SPEC.dtype, shape=SPEC.shape)


def payloads(spec=SPEC):
    return [random.Random(index).randbytes(payload_size(spec)) for index in range(3)]


def chunk_keys(chunk_format, tokens, spec, salt=None):
    keys, size = chunk_format.keys(tokens, salt), spec.shape[2]
    return [keys.of(range(index * size, (index + 1) * size)) for index in range(3)]


async def write(url, tokens, values, spec=SPEC, salt=None):
    chunk_format = VllmFormat(spec, "org/model", "builtin")
    keys = chunk_keys(chunk_format, tokens, spec, salt)
    async with aclosing(chunk_format.source(url).open()) as store:
        for index, value in enumerate(values):
            buffer = memoryview(bytearray(value + bytes(TRAILER_SIZE)))
            chunk_format.seal(keys[index], buffer)
            await store.put(keys[index], buffer)
            assert await store.contains([keys[index]]) == [True]


async def read(url, tokens, spec=SPEC, salt=None):
    """Each of the three chunks, or None."""
    chunk_format, values = VllmFormat(spec, "org/model", "builtin"), []
    keys = chunk_keys(chunk_format, tokens, spec, salt)
    async with aclosing(chunk_format.source(url).open()) as store:
        for index in range(3):
            buffer = memoryview(bytearray(chunk_format.chunk_bytes))
            sound = await store.get(keys[index], buffer) and chunk_format.unseal(keys[index], buffer)
            values.append(bytes(buffer[:-TRAILER_SIZE]) if sound else None)
    return values


async def test_lmcache_reads_our_chunks(server, lmcache, tokens):
    await write(server.url, tokens, payloads(LARGE), LARGE)
    assert lmcache(model="org/model", shape=LARGE.shape) == payloads(LARGE)


async def test_we_read_lmcaches_chunks(server, lmcache, tokens):
    lmcache(values=payloads()[:2])
    assert await read(server.url, tokens) == [*payloads()[:2], None]
    await write(server.url, tokens, payloads())
    assert lmcache() == payloads()


@pytest.mark.parametrize("theirs", [{"dtype": "float16"}, {"shape": (2, 4, 64, 64)}])
async def test_as_many_bytes_of_another_dtype_or_shape_are_a_miss(server, lmcache, tokens, theirs):
    assert lmcache(values=payloads(), **theirs) == payloads()
    assert await read(server.url, tokens) == [None] * 3


@pytest.mark.parametrize("salt", ["tenant", "a/b@c" * 40])
async def test_a_salt_shares_with_itself_alone(server, lmcache, tokens, salt):
    await write(server.url, tokens, payloads(), salt=salt)
    assert lmcache() == []
    lmcache(values=payloads()[::-1])
    assert await read(server.url, tokens, salt=salt) == payloads()
    assert await read(server.url, tokens, salt=salt + "!") == [None] * 3


@pytest.mark.parametrize("name", ["real_zmq"])
async def test_the_zeromq_server_shares_within_a_salt_and_is_left_holding_nothing(server, lmcache, tokens):
    before = server.held
    lmcache(values=payloads(), salt="tenant")
    await write(server.url, tokens, payloads()[::-1], salt="tenant")
    assert await read(server.url, tokens, salt="tenant") == payloads()
    assert server.held == before


async def test_another_chunk_size_than_the_servers_is_named(real_zmq, tokens):
    with pytest.raises(StoreError, match="--kv-chunk-size 64"):
        await read(real_zmq.url, tokens, SPEC._replace(shape=(2, 2, 32, 32)))


async def test_a_redis_cluster_takes_shared_chunks(cluster, tokens):
    await write(cluster.url, tokens, payloads(LARGE), LARGE)
    assert await read(cluster.url, tokens, LARGE) == payloads(LARGE)


async def test_a_folder_keeps_its_checksum_and_hides_shared_chunks_from_other_engines(tmp_path, tokens):
    await write(tmp_path.as_uri(), tokens, payloads())
    plain = SealedFormat(SPEC)
    async with aclosing(plain.source(tmp_path.as_uri()).open()) as store:
        assert await store.contains(chunk_keys(plain, tokens, SPEC)[:1]) == [False]
    damaged = next(tmp_path.glob("*.chunk"))
    damaged.write_bytes(b"!!" + damaged.read_bytes()[2:])
    assert (await read(tmp_path.as_uri(), tokens)).count(None) == 1


@pytest.mark.usefixtures("certain_hits")
async def test_an_engine_shares_the_kv_that_transformers_computes(server, lmcache, tokens, tiny_model, caplog):
    engine = partial(AsyncLLM, tiny_model, kv_share_with_vllm=True, kv_chunk_size=64, kv_store=["mem://", server.url])
    async with engine() as llm:
        cold = await run(llm, tokens)
    assert "no checksum" in caplog.text

    ours = torch.frombuffer(bytearray().join(lmcache(model=tiny_model)), dtype=torch.bfloat16).view(3, *SPEC.shape)
    with torch.no_grad():
        layers = load_transformers(tiny_model)(torch.tensor([tokens[:192]])).past_key_values.layers
    expected = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers], 1).transpose(2, 3).flatten(3)
    assert (torch.cat(list(ours), 2) - expected).abs().mean() < 0.02 * expected.abs().mean()

    async with engine() as llm, asyncio.timeout(60):
        await llm.prefetch(tokens)  # so that no load is late
        warm = await run(llm, tokens)
    assert warm.num_cached_tokens == len(tokens) // 16 * 16  # mem:// is not shared, so it keeps the tail too
    assert bits(warm) == bits(cold)
