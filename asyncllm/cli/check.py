"""`asyncllm cache check`: whether a store works, how fast it is, and whether that beats computing."""

import logging
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import typer

from asyncllm.cli.report import one_line_errors
from asyncllm.cli.setting_flags import JSON
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.logs import start_logging
from asyncllm.connectors import chunk
from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.registry import SCHEMES, display_name, open_store
from asyncllm.connectors.store import ChunkSpec, Store, StoreError
from asyncllm.types.errors import StartupError

# The probe is always the same 4 MiB under the same key, so that repeated checks don't fill a store that can't delete.
PROBE = ChunkSpec("cache check", "bfloat16", (2, 16, 256, 256))
PROBE_KEY = bytes(32)
REDIS_SECONDS = 60
MEASURE_SECONDS = 1.0  # lookups are timed for at most about this long, and so are reads
PREFILL_TOKENS = 1024

_FOR_A_MINUTE = f"one 4 MiB chunk, for {REDIS_SECONDS} s"
# By scheme: the protocol's description, and what the check leaves behind in such a store.
_PROTOCOLS = {
    "lm": ("LMCache's lm://, up to 0.5.6", "one 4 MiB chunk, the same for every check"),
    "lmcache": ("LMCache's ZeroMQ server", "one 4 MiB chunk, until it is evicted"),
    "redis": ("Redis", _FOR_A_MINUTE),
    "rediss": ("Redis over TLS", _FOR_A_MINUTE),
    "file": ("files; these reads come from the page cache", "nothing"),
    "mem": ("this process's memory", "nothing"),
}


class StoreSpeed(NamedTuple):
    lookup_seconds: float
    read_rate: float  # bytes a second


class PrefillSpeed(NamedTuple):
    token_bytes: int
    tokens_per_second: float
    snapshot_bytes: int = 0  # what a hit on a hybrid model loads beside the KV


def check(
    url: Annotated[str, typer.Argument(help=f"A store: {SCHEMES}.")],
    model: Annotated[str | None, typer.Option(help="Run this model here, to find its break-even.")] = None,
    dtype: Annotated[str, typer.Option(help="As for serve.")] = AsyncEngineArgs.dtype,
    device: Annotated[str, typer.Option(help="As for serve.")] = AsyncEngineArgs.device,
    kv_cache_dtype: Annotated[str, typer.Option(help="As for serve.")] = AsyncEngineArgs.kv_cache_dtype,
    speculative_config: Annotated[str | None, typer.Option(help="As for serve.", metavar=JSON)] = None,
    tensor_parallel_size: Annotated[int, typer.Option(help="As for serve.")] = AsyncEngineArgs.tensor_parallel_size,
    distributed_executor_backend: Annotated[str | None, typer.Option(help="As for serve.")] = None,
) -> None:
    """Write to a store and read it back, and compare its speed with a model's."""
    import uvloop

    start_logging(logging.WARNING)
    with one_line_errors():
        args = AsyncEngineArgs(model or "none", dtype=dtype, device=device, kv_store=url)
        args.kv_cache_dtype, args.speculative_config = kv_cache_dtype, speculative_config
        args.tensor_parallel_size = tensor_parallel_size
        args.distributed_executor_backend = distributed_executor_backend
        args.check()
        _say("Store", display_name(url))
        try:
            with _scratch_store(url) as scratch_url:
                speed = uvloop.run(_probe(open_store(scratch_url, PROBE), urlsplit(url).scheme))
        except (StoreError, OSError) as error:
            raise StartupError(str(error)) from None
        if model is None:
            _say("Break-even", "give --model to find it")
        else:
            report_break_even(speed, uvloop.run(_time_prefill(replace(args, kv_store=None))))


def report_break_even(speed: StoreSpeed, prefill: PrefillSpeed) -> None:
    needed = prefill.token_bytes * prefill.tokens_per_second
    _say("Prefill", f"{prefill.tokens_per_second:,.0f} tokens/s here, with {prefill.token_bytes:,} bytes of KV each")
    if prefill.snapshot_bytes:
        _say("Snapshot", f"{prefill.snapshot_bytes:,} bytes of recurrent state, which a hit loads once")
    _say("Break-even", f"{_rate(needed)}; a slower store loses to computing")
    saved = 1 / prefill.tokens_per_second - prefill.token_bytes / speed.read_rate  # seconds per token
    if saved <= 0:
        _say("Verdict", f"computing is {needed / speed.read_rate:.1f}x as fast as loading")
    else:
        block_size = AsyncEngineArgs.block_size
        fixed_seconds = speed.lookup_seconds + prefill.snapshot_bytes / speed.read_rate
        shortest = block_size * (int(fixed_seconds / saved / block_size) + 1)
        _say("Verdict", f"loading is {speed.read_rate / needed:.1f}x as fast as computing, from {shortest} tokens on")


@contextmanager
def _scratch_store(url: str) -> Iterator[str]:
    """A URL for the same store under which the probe is removed afterwards, where the store allows that."""
    parts = urlsplit(url)
    if parts.scheme in ("redis", "rediss"):
        options = [option for option in parts.query.split("&") if not option.startswith("ttl=")]
        yield parts._replace(query="&".join([*options, f"ttl={REDIS_SECONDS}"])).geturl()
    elif parts.scheme == "file":  # a temporary folder keeps the probe from evicting real chunks
        folder = Path(unquote(parts.path, errors="surrogateescape"))
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        with tempfile.TemporaryDirectory(prefix="asyncllm-check-", dir=existing) as scratch:
            yield f"file://{quote(scratch, errors='surrogateescape')}"
    else:
        yield url


async def _probe(store: Store, scheme: str) -> StoreSpeed:
    protocol, leftover = _PROTOCOLS.get(scheme, (f"{scheme}://, from another package", "one 4 MiB chunk"))
    value = memoryview(bytearray(random.Random(0).randbytes(chunk.stored_size(PROBE))))
    chunk.seal(PROBE, PROBE_KEY, value)

    async def read() -> None:
        if not await store.get(PROBE_KEY, copy):
            raise StoreError("the store lost a chunk that it had just taken; it may be full")

    async with aclosing(store):
        if scheme == "lmcache" and isinstance(store, ObjectStore):
            protocol += f"; {await store.connect()}"
        (known,) = await store.contains([PROBE_KEY])
        lookup_seconds = await _median_seconds(lambda: store.contains([PROBE_KEY]))
        _say("Reach", f"yes; a lookup takes {lookup_seconds * 1000:.2f} ms")
        _say("Protocol", protocol)
        write_seconds = await _seconds(lambda: store.put(PROBE_KEY, value))
        skipped = known and scheme == "lmcache"  # that server ignores a write to a key that it has
        _say("Write", "not timed: it has an earlier check's chunk" if skipped else _rate(len(value) / write_seconds))
        _say("Left behind", leftover)
        copy = memoryview(bytearray(len(value)))
        await read()
        if not chunk.verify(PROBE, PROBE_KEY, copy):
            raise StoreError("the store gave back other bytes than it was given")
        speed = StoreSpeed(lookup_seconds, len(value) / await _median_seconds(read))
        _say("Read", f"{_rate(speed.read_rate)}, one chunk at a time")
        return speed


async def _time_prefill(args: AsyncEngineArgs) -> PrefillSpeed:
    from asyncllm.llm import AsyncLLM
    from asyncllm.types.sampling_params import SamplingParams

    async with AsyncLLM.from_engine_args(args) as llm:
        config, layout = llm._engine.config, llm._engine.kv_layout
        if layout is None:
            raise StartupError(f"{args.model} is an encoder, which keeps no KV to store")
        length = min(PREFILL_TOKENS, llm.max_model_len - 1)

        async def prefill() -> None:
            tokens = random.choices(range(config.vocab_size), k=length)
            async for _ in llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1)):
                pass

        seconds = min([await _seconds(prefill) for _ in range(2)])  # the first run includes the warm-up
    return PrefillSpeed(layout.token_bytes, length / seconds, layout.state_pages * layout.block_bytes)


async def _seconds(call: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await call()
    return time.perf_counter() - start


async def _median_seconds(call: Callable[[], Awaitable[object]]) -> float:
    times: list[float] = []
    while len(times) < 15 and sum(times) < MEASURE_SECONDS:
        times.append(await _seconds(call))
    return statistics.median(times)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.1f} MB/s"


def _say(label: str, text: str) -> None:
    typer.echo(f"{label:<13}{text}")
