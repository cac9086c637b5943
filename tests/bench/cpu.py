"""`asyncllm serve` over HTTP beside llama.cpp, in turns, with the machine's ceilings, start-up time and memory."""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from asyncllm.models.config import ModelConfig
from asyncllm.models.folder import find_folder
from tests.bench.workloads import WARM_UP, WORKLOADS
from tests.checkpoints import REAL_MODEL

PEER = Path(".venv-llama")


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@contextmanager
def serving():
    """Yields the port, the process, and the seconds from its start until it was healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "asyncllm", "serve", REAL_MODEL, "--device", "cpu", "--port", str(port)]

    def wait_until_healthy():
        while server.poll() is None:
            with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.01)
        raise RuntimeError("the server did not start")

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield port, psutil.Process(server.pid), timed(wait_until_healthy)
        finally:
            server.terminate()


def our_seconds(port, load):
    def complete(prompt):
        body = {"model": REAL_MODEL, "prompt": prompt, "max_tokens": load.output_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
        assert events[-1]["usage"]["completion_tokens"] == load.output_tokens

    prompts = load.prompts()
    with ThreadPoolExecutor(load.streams) as clients:
        return timed(lambda: list(clients.map(complete, prompts)))


def measure_ceilings():
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("ceilings.cpp"), Path(folder, "ceilings")
        subprocess.run(["g++", "-O3", "-march=native", "-pthread", source, "-o", program], check=True)
        return json.loads(subprocess.check_output([program]))


def floor_seconds(config, load, ceilings):
    """Each step takes the longer of its bytes over the bandwidth and its arithmetic over the multiply-add rate."""
    head = config.vocab_size * config.hidden_size
    attended = config.layers * config.head_size
    body = config.hidden_size * (
        2 * (config.heads + config.kv_heads) * attended + 3 * config.layers * config.intermediate_size
    )

    def step(first, end):
        products = (end - first) * (body + (first + end + 1) * config.heads * attended) + head
        nbytes = 2 * (body + head + load.streams * 2 * first * config.kv_heads * attended)
        return max(2 * load.streams * products / ceilings["fma_gflop_s"], nbytes / ceilings["read_gb_s"]) / 1e9

    decoded = range(load.prompt_tokens, load.prompt_tokens + load.output_tokens - 1)
    return step(0, load.prompt_tokens) + sum(step(position, position + 1) for position in decoded)


def report_start(folder, repeats):
    imports, starts = [], []
    for _ in range(repeats):
        imports.append(timed(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)))
        with serving() as (port, process, seconds):
            starts.append(seconds)
            our_seconds(port, WORKLOADS["decode"])
            resident = process.memory_info().rss
    weights = (folder / "model.safetensors").stat().st_size
    print(f"Start to healthy: {median(starts):.2f} s, {median(starts) / median(imports):.2f}x `import torch`")
    print(f"Resident after decode: {resident / 1e6:.0f} MB, the weights and {(resident - weights) / 1e6:.0f} MB")


def report_workloads(config, names, repeats):
    ceilings = measure_ceilings()
    print("Ceilings: {threads} threads, {read_gb_s} GB/s, {fma_gflop_s} GFLOP/s".format(**ceilings))
    print(f"{'workload':10}{'ours, s':>10}{'llama.cpp, s':>14}{'ratio':>8}{'of ceiling':>12}")
    command = [PEER / "bin/python", "-m", "tests.bench.llama_peer", PEER / "model-f16.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def peer_seconds(name, flash_attention):
            print(name, flash_attention, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        peer.stdout.readline()  # its warm-up
        with serving() as (port, _, _):
            our_seconds(port, WARM_UP)
            for name in names:
                load = WORKLOADS[name]
                turns = [
                    (peer_seconds(name, 0), our_seconds(port, load), peer_seconds(name, 1)) for _ in range(repeats)
                ]
                plain, ours, flash = map(median, zip(*turns, strict=True))
                theirs, share = min(plain, flash), floor_seconds(config, load, ceilings) / ours
                print(f"{name:10}{ours:10.2f}{theirs:14.2f}{theirs / ours:7.2f}x{share:12.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    args, folder = parser.parse_args(), find_folder(REAL_MODEL)
    report_start(folder, args.repeats)
    report_workloads(ModelConfig.read(folder), args.workloads or WORKLOADS, args.repeats)


if __name__ == "__main__":
    main()
