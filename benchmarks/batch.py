"""Runs `asyncllm run-batch` on a tiny model, and reports its memory as the job goes on."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.tiny_models import write_tiny_llama

PARTS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=20_000)
    count = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as name:
        requests, records = Path(name, "in.jsonl"), Path(name, "out.jsonl")
        with requests.open("w") as file:
            for index in range(count):
                body = {"prompt": f"{'A shared document. ' * 5}{index % 50}, question {index}", "max_tokens": 4}
                print(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}), file=file)
        records.touch()
        # The pool is small, so that it is soon full. It takes memory only as it fills.
        flags = ["--model", write_tiny_llama(Path(name, "model")), "--device", "cpu", "--kv-cache-memory-bytes", "32M"]
        began, done, peaks = time.perf_counter(), 0, [0] * PARTS
        job = psutil.Popen([sys.executable, "-m", "asyncllm", "run-batch", "-i", requests, "-o", records, *flags])
        with records.open("rb") as file, suppress(psutil.NoSuchProcess):
            while job.poll() is None:
                done += file.read().count(b"\n")
                part = min(done * PARTS // count, PARTS - 1)
                peaks[part] = max(peaks[part], job.memory_info().rss)
                time.sleep(0.05)
    print(f"{count} lines in {time.perf_counter() - began:.1f} s")
    print(f"Peak MiB in each of {PARTS} equal parts of the job:", *(f"{peak / 2**20:.0f}" for peak in peaks))
    sys.exit(job.wait())


if __name__ == "__main__":
    main()
