"""Measures how responsive the server stays with many open streams, and while it handles large requests."""

import argparse
import asyncio
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import pairwise
from multiprocessing import get_context
from statistics import median, quantiles

import httpx
import uvloop

from asyncllm.cli.listener import allow_many_connections
from tests.server.crowd import Crowd, events, post
from tests.servers import EngineServer

COMPLETIONS, CHAT, SIZE = "/v1/completions", "/v1/chat/completions", 2 * 2**20
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}
SEATS = 256
LARGE = {
    "nothing": None,
    "2 MB of text": (COMPLETIONS, {"prompt": "word " * (SIZE // 5)}),
    "2 MB of token ids": (COMPLETIONS, {"prompt": [123] * (SIZE // 5)}),
    "2 MB in 16,000 messages": (CHAT, {"messages": [{"role": "user", "content": "word " * 20}] * 16000}),
    "2 MB to /tokenize": ("/tokenize", {"prompt": "word " * (SIZE // 5)}),
    "4,000 tokens echoed with 20 logprobs": (COMPLETIONS, {"prompt": "word " * 800, "echo": True, "logprobs": 20}),
}


def probe_health(url):
    """Times /health until no request is open. It runs in its own process, where the other clients can't delay it."""
    seconds = []
    with httpx.Client(base_url=url, timeout=60) as http:
        while http.get("/load").json()["server_load"]:
            began = time.perf_counter()
            http.get("/health").raise_for_status()
            seconds.append(time.perf_counter() - began)
            time.sleep(0.005)
    return seconds


async def crowd(server, options):
    loop, clients = asyncio.get_running_loop(), Crowd(server.port, options.streams, options.tokens)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        await loop.run_in_executor(pool, probe_health, server.url)  # only starts the process
        _, _, first = await post(server.port, COMPLETIONS, ENDLESS | {"prompt": ["a"] * SEATS})
        with closing(first):  # this request fills the batch, so no other finishes before all are open
            probing = loop.run_in_executor(pool, probe_health, server.url)
            await clients.open()
        usages = await clients.finish()
        seconds = await probing
    complete = sum(usage["completion_tokens"] == options.tokens for usage in usages)
    print(f"{options.streams} streams open at once: {complete} of the {len(usages)} that stayed are complete")
    p50, p99 = median(seconds), quantiles(seconds, n=100, method="inclusive")[98]
    print(f"/health ({len(seconds)}): p50 {1e3 * p50:.1f} ms, p99 {1e3 * p99:.1f} ms, most {1e3 * max(seconds):.1f} ms")


async def longest_gap(port, large):
    """Returns a stream's longest gap between events while the large request is handled, and that request's status."""
    content = large and json.dumps(large[1]).encode()
    _, reader, writer = await post(port, COMPLETIONS, ENDLESS)

    async def disturb():
        status = "-"
        if large:
            status, _, other = await post(port, large[0], content)
            other.close()
        await asyncio.sleep(0.3)
        return status

    with closing(writer):
        stream = events(reader)
        await anext(stream)
        times, disturbing = [time.perf_counter()], asyncio.create_task(disturb())
        async for _ in stream:
            times.append(time.perf_counter())
            if disturbing.done():
                break
    return max(later - earlier for earlier, later in pairwise(times)), await disturbing


async def measure(server, options):
    await crowd(server, options)
    for name, large in LARGE.items():
        runs = [await longest_gap(server.port, large) for _ in range(options.repeats)]
        gaps = [1e3 * gap for gap, _ in runs]
        print(f"Longest gap beside {name} (status {runs[0][1]}): median {median(gaps):.1f} ms, most {max(gaps):.1f} ms")


def main():
    from tests.tiny_models import write_tiny_llama  # the probing process has no use for torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_llama(folder, max_position_embeddings=2**17)
        with EngineServer(model, "--max-num-seqs", SEATS, "--no-speculation") as server:
            uvloop.run(measure(server, options))


if __name__ == "__main__":
    main()
