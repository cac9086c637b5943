"""Many small mixed requests, with adapters that swap over one slot and a dead tier. Memory must stay flat."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from random import Random

import httpx

from tests.adapters import write_adapter
from tests.servers import EngineServer, free_ports
from tests.soak.overload import MIB, resident
from tests.tiny_models import write_tiny_llama

MOST_GROWTH = 0.01
WARM_UP = 0.3  # of the requests: the allocators take about 15,000 to reach their high-water mark
CLIENTS, SAMPLES = 8, 10
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def next_request(random):
    text = f"Document {random.randrange(20)}. " * random.randrange(1, 8) + str(random.random())
    body = {"model": random.choice(["base", "one", "two"]), "max_tokens": random.randrange(1, 5)}
    chat = body | {"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": text}]}
    return random.choice(
        [
            ("/v1/completions", body | {"prompt": text, "stream": random.random() < 0.5}),
            ("/v1/completions", body | {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
            ("/v1/completions", body | {"prompt": text, "structured_outputs": {"choice": ["a", text]}}),
            ("/v1/completions", body | {"prompt": text, "temperature": -1}),  # refused
            ("/v1/chat/completions", chat | {"stream": True, "repetition_penalty": 1.1}),
            ("/v1/chat/completions", chat | {"tools": [TOOL], "tool_choice": "required"}),
            ("/v1/embeddings", {"model": body["model"], "input": text}),
            ("/tokenize", {"prompt": text}),
        ]
    )


async def send(url, random, count):
    async def client(http):
        while next(left, None) is not None:
            path, body = next_request(random)
            response = await http.post(path, json=body)
            assert response.status_code == (400 if "temperature" in body else 200), response.text

    left = iter(range(count))
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    batch, random, sizes = parser.parse_args().requests // SAMPLES, Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_llama(Path(folder, "model"))
        adapters = [f"{name}={write_adapter(Path(folder, name), model, len(name))}" for name in ("one", "two")]
        stores = ["mem://?max_size=1MB", f"lm://127.0.0.1:{free_ports(1)[0]}"]
        flags = ["--served-model-name", "base", "--num-gpu-blocks-override", 512, "--kv-chunk-size", 32]
        with EngineServer(model, *flags, "--enable-lora", "--lora-modules", *adapters, "--kv-store", *stores) as server:
            for done in range(batch, batch * SAMPLES + 1, batch):
                asyncio.run(send(server.url, random, batch))
                sizes.append(resident(server.process))
                print(f"{done:7,} requests: {sizes[-1] / MIB:.1f} MiB", flush=True)
    warm = sizes[round(WARM_UP * SAMPLES) - 1 :]
    growth = max(warm) / warm[0] - 1
    print(f"{'FAILED' if growth > MOST_GROWTH else 'Passed'}: it grew by {growth:.2%} after the warm-up")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
