import asyncio
import os
from contextlib import aclosing, suppress
from pathlib import Path

from asyncllm.connectors.stores.lmcache_zmq import shared_memory
from asyncllm.connectors.stores.lmcache_zmq.client import ZmqLimits
from asyncllm.connectors.stores.lmcache_zmq.store import LmcacheZmqStore
from tests.connectors.support import SPEC

NOTHING = {"registrations": 0, "sessions": 0, "locks": 0}
IDLE = NOTHING | {"registrations": 1}


def client(server, spec=SPEC, timeout=30, keep_seconds=0.02, **limits):
    limits = ZmqLimits(timeout, keep_seconds=keep_seconds, **limits)
    return aclosing(LmcacheZmqStore("127.0.0.1", server.port, spec, limits))


async def settles(server, held):
    async with asyncio.timeout(10):
        while server.held != held:
            await asyncio.sleep(0.01)  # The real server can only be polled.


def elsewhere(monkeypatch, folder):
    """Give this process a /dev/shm that a real server can't see, as another host or container has."""
    monkeypatch.setattr(shared_memory, "FOLDER", folder)


def open_segments(pid="self"):
    """A path to each staging segment that the process has open, by its name."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "asyncllm-staging-" in (target := os.readlink(link)):
                found[Path(target.removesuffix(" (deleted)")).name] = link
    return found
