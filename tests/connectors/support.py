import asyncio
import random
import socket
import uuid

from asyncllm.connectors import chunk
from asyncllm.connectors.contract import key as key
from asyncllm.connectors.objects import Kind, ObjectKey
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.lmcache_tcp.wire import REPLY_SIZE, Command, ReplyHeader, RequestHeader

SPEC = ChunkSpec("0123abcd", "bfloat16", (2, 3, 16, 8))
MIB = 1 << 20
NAME = "model@1@0@1@half"  # a key that an lm:// server accepts


def fresh_spec():
    """The real server is shared between tests and can't be emptied, so each test uses a new model name."""
    return SPEC._replace(model=uuid.uuid4().hex)


def value(seed, size=1000):
    return memoryview(random.Random(seed).randbytes(size))


async def fetch(store, key, size=1000):
    into = bytearray(size)
    return bytes(into) if await store.get(key, memoryview(into)) else None


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def read(connection, count):
    """Returns fewer than `count` bytes if the server closes the connection."""
    data = b""
    while len(data) < count and (part := connection.recv(count - len(data))):
        data += part
    return data


def ask(connection, command=Command.HEALTH, name=NAME):
    connection.sendall(RequestHeader(command, name).pack())
    return ReplyHeader.unpack(read(connection, REPLY_SIZE))


def tail_key(number, tokens, label=None, spec=SPEC):
    size = chunk.payload_size(spec) * tokens // spec.shape[2] + chunk.TRAILER_SIZE
    return ObjectKey(key(number), Kind.TAIL, tokens, size, label)
