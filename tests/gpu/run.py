"""Proves the CUDA back end on this machine's GPU. `make test-gpu` runs it.

Compiling kernels takes most of the time, so the tests run in many processes, which share the GPU and the caches of
compiled kernels. Those that measure the GPU's memory, or need much of it, follow in one process.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PARTS = sorted(file.stem.removeprefix("test_") for file in Path(__file__).parent.glob("test_*.py"))
# What the tests import, here or in the engine, and the package that has each.
PACKAGES = {"cuda": "cuda-bindings", "pytest_timeout": "pytest-timeout", "xdist": "pytest-xdist", "yaml": "pyyaml"}
PACKAGES |= {name: name for name in ("anyio", "gguf", "jinja2", "llguidance", "msgspec", "peft", "prometheus_client")}
PACKAGES |= {name: name for name in ("psutil", "pytest", "rich", "torch", "transformers", "triton", "typer")}
PACKAGES |= {name: name for name in ("uvloop", "xxhash")}
PROCESS_BYTES = 4 << 30  # of the GPU's memory: a context, cuBLAS and the largest of the tests that run side by side
TEST_SECONDS = 150
NO_TESTS = 5  # pytest's exit status when a selection is empty


def choose_processes(rehearse):
    import torch

    from asyncllm.ops.host import usable_cores

    if rehearse:
        return usable_cores()
    if not torch.cuda.is_available():
        sys.exit("These tests need an NVIDIA GPU and a CUDA build of torch. Without one, add ARGS=--rehearse")
    gpu = torch.cuda.get_device_properties(0)
    print(f"{torch.cuda.device_count()} x {gpu.name}, torch {torch.__version__}", flush=True)
    return max(min(usable_cores(), gpu.total_memory // PROCESS_BYTES), 1)


def cut_slice():
    """Here, so that the tests' processes don't all cut it at once. Without it, only the tests that need it fail."""
    from tests.gpu.trained import MissingSliceError, cut

    try:
        cut()
    except MissingSliceError as error:
        print(error, flush=True)


def run_pytest(processes, *arguments):
    # An engine can't close while a kernel hangs. So a test that is overdue ends its process, which xdist replaces.
    options = [f"--numprocesses={processes}", "--dist=worksteal", f"--timeout={TEST_SECONDS}"]
    options.append("--timeout-method=thread")
    # Each process has a core, so further threads would only compete.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "pytest", "--quiet", *options, *arguments]
    return subprocess.call(command, cwd=ROOT, env=environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("--parts", nargs="*", choices=PARTS, help="the default is all")
    parser.add_argument("--processes", type=int, help="the default is one for each core, if the GPU has room")
    parser.add_argument("--rehearse", action="store_true", help="try the tests themselves, on a stand-in for a GPU")
    args, for_pytest = parser.parse_known_args()
    began, parts = time.monotonic(), args.parts or PARTS
    if missing := [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]:
        sys.exit(f"These tests need more packages. Run: {sys.executable} -m pip install {' '.join(missing)}")
    processes = args.processes or choose_processes(args.rehearse)
    if "trained" in parts:
        cut_slice()

    common = [*(f"tests/gpu/test_{part}.py" for part in parts), *for_pytest, *["--rehearse"] * args.rehearse]
    statuses = [run_pytest(processes, *common, "-m", "not alone"), run_pytest(1, *common, "-m", "alone")]
    passed = set(statuses) - {NO_TESTS} == {0}
    verdict = "FAILED" if not passed else "rehearsed, which proves nothing about a GPU" if args.rehearse else "passed"
    print(f"{' '.join(parts)}: {verdict}, in {time.monotonic() - began:.0f} s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
