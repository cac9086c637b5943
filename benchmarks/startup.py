"""The `start` workload of the CPU benchmark: the time until a server is healthy, and the memory that it holds."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.served import serving, timed
from benchmarks.variants import VARIANTS, checkpoint, our_seconds
from benchmarks.workloads import WORKLOADS


def read_through(files):
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure_start(model, folder, variant, rounds):
    served, weights = checkpoint(model, folder, variant)
    files = [Path(served)] if VARIANTS[variant].gguf else list(folder.glob("*.safetensors"))
    imports, reads, starts = [], [], []
    for _ in range(rounds):
        imports.append(timed(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)))
        reads.append(timed(lambda: read_through(files)))
        start = time.perf_counter()
        with serving(served, *VARIANTS[variant].flags) as server:
            starts.append(time.perf_counter() - start)
            our_seconds(server, WORKLOADS["decode"])
            resident = psutil.Process(server.process.pid).memory_info().rss
    print(
        f"{variant}: healthy after {median(starts):.2f} s. `import torch` takes {median(imports):.2f} s, "
        f"and reading the weights {median(reads):.2f} s\n"
        f"{variant}: {resident / 1e6:.0f} MB resident after decode, the weights and {(resident - weights) / 1e6:.0f} MB"
    )
    seconds = {"seconds": starts, "import_torch_seconds": imports, "read_seconds": reads}
    return seconds | {"resident_bytes": resident, "weight_bytes": weights}
