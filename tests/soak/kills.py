"""Kills and restarts: of a store at any moment, and of an engine while it writes a chunk to disk."""

import asyncio
import threading
from contextlib import suppress

import httpx
import psutil

from asyncllm.connectors.stores.disk.names import LEDGER, PARTIAL


async def restart(server, seconds_down):
    server.stop()
    await asyncio.sleep(seconds_down)
    for _ in range(8):  # the lm:// server can't bind its port while a connection to it is in TIME_WAIT
        with suppress(ChildProcessError):
            return await asyncio.to_thread(server.start)
        await asyncio.sleep(10)
    await asyncio.to_thread(server.start)


async def kill_during_a_write(server, folder, traffic, client):
    """After the kill, it asks the restarted engine for the prompts whose chunks were being written."""
    over, asks = threading.Event(), []
    killing = asyncio.create_task(asyncio.to_thread(_kill_at_a_write, server, folder / PARTIAL, over))
    try:
        while not killing.done():
            asks.append(ask := traffic.long())
            try:
                await client.send(server.url, ask.route, ask.body)
            except httpx.TransportError:
                await asyncio.wait_for(killing, 10)  # times out if the engine died of something else
    finally:
        over.set()
    killing.result()
    assert (folder / PARTIAL).exists()
    client.events["engine kills during a disk write"] += 1

    await asyncio.to_thread(server.start)
    for ask in [*reversed(asks[-3:]), traffic.long()]:
        cached = await client.check(server.url, ask._replace(body=ask.body | {"stream": False}))
        client.events["tokens loaded from a killed engine's folder"] += cached
    try:
        await asyncio.to_thread(server.wait_until, lambda: _is_in_order(folder))
    except TimeoutError:
        client.failures.append(f"the restarted engine left {folder} with a partial file or a wrong ledger")


def _kill_at_a_write(server, partial, over):
    """A write takes microseconds, so the engine is frozen when one is seen, and killed if it is still unfinished."""
    while not over.is_set():
        if not partial.exists():
            over.wait(0.0001)
            continue
        server.process.suspend()
        threads = [psutil.Process(thread.id) for thread in server.process.threads()]
        while any(thread.status() != psutil.STATUS_STOPPED for thread in threads):
            over.wait(0.0001)
        if partial.exists():
            server.stop()
            return
        server.process.resume()


def _is_in_order(folder):
    with suppress(FileNotFoundError):  # evicted meanwhile
        total = sum(path.stat().st_size for path in folder.glob("*.chunk"))
        return not (folder / PARTIAL).exists() and int((folder / LEDGER).read_text()) == total
    return False
