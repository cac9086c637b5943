"""Offload on the real servers, on the CPU, with the engine's own prefix cache cold. Each figure is a median."""

import argparse
import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import mean, median, quantiles
from unittest.mock import patch

import uvloop

from asyncllm import RequestOutputKind, SamplingParams
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.lmcache_tcp import wire as lm_wire
from benchmarks.restart import engine, first_token
from benchmarks.workloads import LARGE_MODEL, Workload
from tests.lmcache_server import VENV, real_tcp_server, real_zmq_server
from tests.oracle import finish
from tests.redis_server import RedisServer

SECRET = {"ASYNCLLM_KV_SECRET": "only for this benchmark"}
QUESTION_TOKENS = 16
TOKEN_BYTES = 23_040
CHUNK_BYTES = 256 * TOKEN_BYTES
STORING_LOADS = [((24, 56, 120, 300), 32), ((56,) * 4, 16)]  # the prompts' lengths, and each answer's
STORING_TURNS, STORING_WARM_UP = 46, 6
STORING_POOL_BYTES = 32 * 2**20
REPEATS = 5


def tokens(count):
    return Workload(1, count, 1).prompts()[0]


def after_restart(stores, document, questions=1, variables=None, **engine_args):
    """The seconds to the first token of each new question about the document, in one new process."""
    prompts = [document + tokens(QUESTION_TOKENS) for _ in range(questions)]
    command, given = [sys.executable, "-m", "benchmarks.restart"], json.dumps([stores, prompts, engine_args]).encode()
    results = json.loads(subprocess.check_output(command, input=given, env=os.environ | (variables or {})))
    if stores and results[0][1] < len(document) - 16:
        print(f"Only {results[0][1]} of {len(document)} tokens came from {stores}")
    return [seconds for seconds, _ in results]


@contextmanager
def every_store():
    """The LMCache server has its default transfer mode."""
    with ExitStack() as stack:
        urls = {"disk": Path(stack.enter_context(tempfile.TemporaryDirectory())).as_uri()}
        servers = {"lm": real_tcp_server, "lmcache": partial(real_zmq_server, mode=""), "redis": RedisServer}
        for name, server in servers.items():
            urls[name] = stack.enter_context(server()).url
        yield urls


async def prefetch(stores, document, variables=None, **engine_args):
    with patch.dict(os.environ, variables or {}):
        async with engine(stores, **engine_args) as llm:
            await llm.prefetch({"prompt_token_ids": document})


async def restarts(_, lengths=(2048, 2200, 4096), **engine_args):
    with every_store() as urls:
        runs = {"cold": (None, None), **{name: (url, None) for name, url in urls.items()}}
        runs["disk with a secret"] = urls["disk"], SECRET
        for length in lengths:
            document = tokens(length)
            await prefetch(list(urls.values()), document, **engine_args)
            await prefetch(urls["disk"], document, SECRET, **engine_args)
            turns = [
                [after_restart(url, document, 1, variables, **engine_args)[0] for url, variables in runs.values()]
                for _ in range(REPEATS)
            ]
            times = dict(zip(runs, map(median, zip(*turns, strict=True)), strict=True))
            cold = times.pop("cold")
            hits = [f"{name} {1e3 * one:.0f} ms ({cold / one:.1f}x)" for name, one in times.items()]
            print(f"First token after a restart, {length} tokens: cold {cold:.2f} s, {', '.join(hits)}", flush=True)


async def repeats(_):
    """With the grace period that ships, a store has to win the race even for a prompt of two blocks."""
    prompts = [tokens(length) for length in (17, 40, 100, 229, 255, 256, 489, 1000)]
    with every_store() as urls:
        async with engine(list(urls.values())) as llm:
            expected = [(await finish(llm, prompt, max_tokens=4)).outputs[0].logprobs for prompt in prompts]
        for name, url in urls.items():
            async with engine(url) as llm:
                results = [await finish(llm, prompt, max_tokens=4) for prompt in prompts]
            assert [result.outputs[0].logprobs for result in results] == expected
            most = max(len(result.prompt_token_ids) - result.num_cached_tokens for result in results)
            print(f"Prompts of 17 to 1,000 tokens again from {name}: at most {most} tokens computed, the same bits")


async def restarts_int8(server):
    print("With int8:")
    await restarts(server, (4096,), quantization="int8")


async def large(_):
    """A hit can't take less than the question's own step, timed on a local hit, plus one read of the files."""

    def bare_read(folder):
        paths = list(Path(folder).glob("*.chunk"))
        buffer = bytearray(b"x") * max(path.stat().st_size for path in paths)
        start = time.perf_counter()
        for path in paths:
            with path.open("rb", buffering=0) as file:
                file.readinto(buffer)
        return time.perf_counter() - start

    document, turns = tokens(2048), []
    for name, variables in (("plain", None), ("with a secret", SECRET)):
        with tempfile.TemporaryDirectory() as folder:
            await prefetch(url := Path(folder).as_uri(), document, variables, model=LARGE_MODEL)
            turns.clear()
            for _ in range(REPEATS):
                read = bare_read(folder)  # first, as the restart adds its question's tail to the folder
                hit, *local = after_restart(url, document, 4, variables, model=LARGE_MODEL)
                turns.append((hit, median(local), read, hit / (median(local) + read)))
        hit, step, read, ratio = map(median, zip(*turns, strict=True))
        print(f"1.7B, 2,048 tokens from disk, {name}: {1e3 * hit:.0f} ms, {ratio:.2f}x of the question's", end=" ")
        print(f"step ({1e3 * step:.0f} ms) and a bare read ({1e3 * read:.0f} ms)", flush=True)


async def read_rate(server):
    spec = ChunkSpec("bench", "bfloat16", (2, 30, 256, 192))
    keys, buffers = [b"\xff" + os.urandom(7) for _ in range(16)], [memoryview(bytearray(CHUNK_BYTES)) for _ in range(4)]
    names = [lm_wire.chunk_key(spec, key) for key in keys]

    async def ours():
        async def read(share, buffer):
            assert all([await store.get(key, buffer) for key in share])

        start = time.perf_counter()
        await asyncio.gather(*(read(keys[index::4], buffer) for index, buffer in enumerate(buffers)))
        return time.perf_counter() - start

    def bare():
        start = time.perf_counter()
        for name in names:
            plain.sendall(lm_wire.RequestHeader(lm_wire.Command.GET, name).pack())
            plain.recv(lm_wire.REPLY_SIZE, socket.MSG_WAITALL)
            rest = buffers[0]
            while rest:
                rest = rest[plain.recv_into(rest) :]
        return time.perf_counter() - start

    def theirs():
        print(*names, file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    command = [VENV / "bin/python", "-P", Path(__file__).with_name("lmcache_reader.py"), server.url]
    settings = os.environ | {"PYTHONPATH": str(VENV / "0.5.6"), "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    async with aclosing(open_store(server.url, spec)) as store:
        for key in keys:
            await store.put(key, memoryview(os.urandom(CHUNK_BYTES)))
        plain = socket.create_connection(("127.0.0.1", server.port))
        with plain, subprocess.Popen(command, env=settings, **pipes) as peer:
            turns = [(theirs(), await ours(), bare()) for _ in range(21)]
    lmcache, own, loop = (len(keys) * CHUNK_BYTES / median(one) / 1e6 for one in zip(*turns, strict=True))
    print(f"lm:// read rate: {own:.0f} MB/s, {own / lmcache:.2f}x LMCache's client, {own / loop:.0%} of recv_into")


async def storing(_, names=("disk", "lm", "lmcache", "redis")):
    """Many short turns, since the machine's speed drifts. The time includes the last object's way to the store.

    Both KV pools are small, and the first turns are not counted. So no engine pays for the first touch of its pool.
    """

    async def seconds(llm, prompts, answer_tokens):
        start = time.perf_counter()
        await asyncio.gather(*(finish(llm, prompt, max_tokens=answer_tokens, logprobs=None) for prompt in prompts))
        while llm is not plain and llm._engine.offload.tiers[0].has_queued:
            await asyncio.sleep(0.001)
        return time.perf_counter() - start

    small = partial(engine, kv_cache_memory_bytes=STORING_POOL_BYTES)
    with every_store() as urls:
        async with small() as plain:
            for (lengths, answer_tokens), name in product(STORING_LOADS, names):
                ratios = []
                async with small(urls[name]) as offloading:
                    for turn in range(STORING_TURNS):
                        prompts = [*map(tokens, lengths)]  # the same for both, since drafts make some answers quicker
                        order = [plain, offloading][:: (-1) ** turn]
                        times = {llm: await seconds(llm, prompts, answer_tokens) for llm in order}
                        ratios.append(times[plain] / times[offloading])
                    stored = sum_of(offloading, "asyncllm_kv_store_bytes_total", direction="write") // TOKEN_BYTES
                assert stored >= STORING_TURNS * sum((length + answer_tokens - 1) // 16 * 16 for length in lengths)
                low, middle, high = quantiles(ratios[STORING_WARM_UP:])
                print(f"Throughput with all stored to {name}, {lengths} tokens in and {answer_tokens} out:", end=" ")
                print(f"{middle:.1%} of no store (quartiles {low:.1%} and {high:.1%})", flush=True)


def sum_of(llm, name, **labels):
    samples = [sample for metric in llm.registry.collect() for sample in metric.samples if sample.name == name]
    assert samples, name
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@asynccontextmanager
async def throttled(port, rate):
    """A proxy that passes `rate` bytes a second each way on each connection."""

    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while (data := await reader.read(1 << 15)) and not writer.is_closing():
                writer.write(data)
                await asyncio.sleep(len(data) / rate)
        writer.close()

    async def serve(client_reader, client_writer):
        with suppress(asyncio.CancelledError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pipe(client_reader, writer), pipe(reader, client_writer))

    proxy = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"lm://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    proxy.close()


async def bad_stores(server):
    """Each is a new engine's first request, so that no breaker has tripped yet."""

    async def seconds(url, prompt):
        llm = engine(url)
        try:
            return (await first_token(llm, prompt))[0]
        finally:
            await llm.aclose(timeout=0)

    async def stalled(prompt):
        server.process.suspend()
        try:
            return await seconds(server.url, prompt)
        finally:
            server.process.resume()

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        down = f"lm://127.0.0.1:{unheard.getsockname()[1]}"
        for length, repeats in ((288, 9), (2080, 3)):
            prompt = tokens(length)
            async with engine(server.url) as llm:
                await llm.prefetch({"prompt_token_ids": prompt})
            async with throttled(server.port, 1e6) as slow:
                runs = {"down": partial(seconds, down), "stalled": stalled, "at 1 MB/s": partial(seconds, slow)}
                # Each run is set against the mean of the runs without a store just before and after it.
                plain, extra = [await seconds(None, prompt)], {name: [] for name in runs}
                for name in [*runs] * repeats:
                    bad = await runs[name](prompt)
                    plain.append(await seconds(None, prompt))
                    extra[name].append(1e3 * (bad - mean(plain[-2:])))
            none = 1e3 * median(plain)
            figures = ", ".join(f"{name} {median(one):+.0f}" for name, one in extra.items())
            print(f"First token, {length} tokens, ms: no store {none:.0f} (bound {0.1 * none + 50:+.0f}), {figures}")


async def gaps(server):
    document, ratios = tokens(4096), []
    params = SamplingParams(max_tokens=1000, ignore_eos=True, temperature=0, output_kind=RequestOutputKind.DELTA)
    async with engine(server.url) as llm:
        await llm.prefetch({"prompt_token_ids": document})
    for _ in range(7):
        async with (
            engine(server.url) as llm,
            aclosing(llm.generate({"prompt_token_ids": tokens(32)}, params)) as stream,
        ):
            counts = llm._engine.offload.tiers[0].stats.objects  # a scrape for each token would itself be a load
            usual = [await anext(stream) and time.perf_counter() for _ in range(40)]
            loading, during = asyncio.create_task(first_token(llm, document + tokens(1))), usual[-1:]
            while counts["loaded"] < 16 and not loading.done():
                during.append(await anext(stream) and time.perf_counter())
            assert (await loading)[1] == 4096
        ratios.append(max(b - a for a, b in pairwise(during)) / median(b - a for a, b in pairwise(usual)))
    print(
        f"A stream's longest gap during a 94 MB load: {median(ratios):.1f}x its usual (worst of 7: {max(ratios):.1f}x)"
    )


BENCHMARKS = {
    function.__name__: function
    for function in (restarts, restarts_int8, repeats, large, read_rate, storing, bad_stores, gaps)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=", ".join(BENCHMARKS))
    logging.getLogger("asyncllm").setLevel(logging.ERROR)
    for name in parser.parse_args().benchmarks or BENCHMARKS:
        with real_tcp_server() as server:
            uvloop.run(BENCHMARKS[name](server))


if __name__ == "__main__":
    main()
