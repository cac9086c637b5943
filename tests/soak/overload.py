"""Requests that are within the stated limits but as costly as they can be, each kind alone and then all at once.

The server and its child processes must stay within their idle memory, the KV pool and 1 GiB, and /health must answer.
"""

import argparse
import asyncio
import inspect
import json
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import httpx
import psutil

from asyncllm.cli.listener import allow_many_connections
from tests.servers import EngineServer
from tests.tiny_models import REAL_MODEL

MIB = 2**20
KV_POOL, ALLOWANCE = 256 * MIB, 1024 * MIB
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROSE = (inspect.getdoc(json) + " ") * 2000
ENDLESS = {"max_tokens": None, "ignore_eos": True, "stream": True}
# After this grammar's literal, one mask takes longer than any worker of the sandbox allows.
GRAMMAR = {"grammar": f'start: ALL\nALL: "{"x" * 300}" {"PART " * 400}\nPART: /{"a?" * 50}/'}


def request(path, body, missing=0):
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(content) + missing}\r\n\r\n".encode() + content


def chat(content, **fields):
    return request(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields)


def loads():
    """For each kind: how many clients, what each sends, and whether it reads the answer."""
    cut = {"truncate_prompt_tokens": 10}
    echo = {"prompt": PROSE[:4000], "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}
    return {
        "tokenize": (120, request("/tokenize", {"prompt": PROSE[:4_000_000]}), True),
        "tokenize emoji": (12, request("/tokenize", {"prompt": "\U0001fae8" * 4_000_000}), True),
        "detokenize": (30, request("/detokenize", {"tokens": [30197] * 2**20}), True),
        "queued ids": (160, request(COMPLETIONS, {"prompt": [999] * 2_000_000} | cut | ENDLESS), True),
        "queued texts": (160, request(COMPLETIONS, {"prompt": "é" + PROSE[:4_000_000]} | cut | ENDLESS), True),
        "wide chats": (30, chat("😀" + "word " * 3_000_000), True),
        "echo": (10, request(COMPLETIONS, echo), True),
        "echo, unread": (10, request(COMPLETIONS, echo | {"n": 320}), False),
        "many answers": (40, request(COMPLETIONS, {"prompt": [999] * 8000, "n": 1024} | ENDLESS), True),
        "embeddings": (30, request("/v1/embeddings", {"input": [PROSE[:15_000]] * 1024}), True),
        "streams": (5000, request(COMPLETIONS, {"prompt": PROSE[:2000], "logprobs": 20} | ENDLESS), False),
        "stalled uploads": (600, request(COMPLETIONS, {"prompt": "a" * 15_000_000}, missing=1), True),
        "silent sockets": (2000, b"", True),
        "grammars": (10, request(COMPLETIONS, {"prompt": "a", "max_tokens": 900, "structured_outputs": GRAMMAR}), True),
    }


async def client(port, data, reads, outcomes):
    status = "open"
    try:
        with suppress(ConnectionError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer):
                answer = asyncio.ensure_future(reader.read(12))
                try:
                    for start in range(0, len(data), MIB // 4):
                        if not answer.done():  # a refusal may come early
                            writer.write(memoryview(data)[start : start + MIB // 4])
                            await writer.drain()
                    status = (await answer)[9:].decode() or "cut"
                finally:
                    answer.cancel()
                while await (reader.read(MIB) if reads else asyncio.Future()):
                    pass
            return
        status = "cut"
    finally:
        outcomes[status] += 1


def resident(process):
    sizes = []
    for one in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sizes.append(one.memory_info().rss)
    return sum(sizes)


async def watch_memory(process, cap, peaks):
    """Runs on a thread, since the clients keep the loop busy. Past the cap, it ends the server as a cgroup would."""
    while peaks[-1] <= cap:
        peaks.append(max(peaks[-1], await asyncio.to_thread(lambda: time.sleep(0.02) or resident(process))))
    process.kill()


async def run_load(server, kinds, seconds, cap):
    """Gives the most memory, the slowest /health in seconds, and what became of the clients."""
    outcomes, peaks, slowest, ends = Counter(), [0], 0.0, time.monotonic() + seconds
    watcher = asyncio.create_task(watch_memory(server.process, cap, peaks))
    clients = [
        asyncio.create_task(client(server.port, data, reads, outcomes))
        for count, data, reads in kinds
        for _ in range(count)
    ]

    def probe():
        began = time.monotonic()
        httpx.get(f"{server.url}/health", timeout=30, trust_env=False, verify=False).raise_for_status()
        return time.monotonic() - began

    try:
        while time.monotonic() < ends and not all(one.done() for one in clients):
            slowest = max(slowest, await asyncio.to_thread(probe))
            await asyncio.sleep(0.2)
    finally:
        for task in (watcher, *clients):
            task.cancel()
        await asyncio.wait([watcher, *clients])
    return peaks[-1], slowest, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="by default, each and then all")
    parser.add_argument("--seconds", type=float, default=15, help="for each kind; all at once get four times that")
    options, kinds = parser.parse_args(), loads()
    allow_many_connections()
    with EngineServer(REAL_MODEL, "--kv-cache-memory-bytes", KV_POOL) as server:
        httpx.post(server.url + COMPLETIONS, json={"prompt": "a"}, timeout=60, trust_env=False).raise_for_status()
        idle = resident(server.process)
        cap = idle + KV_POOL + ALLOWANCE
        print(f"Idle: {idle // MIB} MiB. The cap is {(cap - idle) // MIB} MiB above that.")
        for name in options.kinds or [*kinds, "all"]:
            chosen, seconds = (kinds.values(), 4) if name == "all" else ([kinds[name]], 1)
            peak, slowest, outcomes = asyncio.run(run_load(server, chosen, seconds * options.seconds, cap))
            print(f"{name:16}{(peak - idle) // MIB:+6} MiB   /health {slowest:5.2f} s   {dict(outcomes)}", flush=True)
            if peak > cap:
                sys.exit("FAILED: over the cap")
            server.wait_until(lambda: not httpx.get(f"{server.url}/load", trust_env=False).json()["server_load"], 300)
    print("Passed")


if __name__ == "__main__":
    main()
