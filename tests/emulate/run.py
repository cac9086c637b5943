"""`python -m tests.emulate.run [LANE...]`: the kernels' machine code on emulated CPUs, against this CPU's bits."""

import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from asyncllm.ops.cpu.library import DTYPES
from tests.emulate import bochs, scenarios
from tests.sanitize.dump import dumping
from tests.sanitize.run import DIFFERS, expect, run

ROOT = Path(__file__).parents[2]
BUILDS = ROOT / "build/emulate"
CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"]
BUILD_OPTIONS = {"x86": [], "arm": CROSS}


class Lane(NamedTuple):
    build: str
    isas: str  # all that the library must find there. The first is replayed
    replay: Callable  # given the build's folder, a dump and an instruction set
    packages: dict[str, str]  # Debian's, by a file or program that each brings


def in_qemu(command, folder, *arguments):
    return run(*command.split(), folder / "replay", *arguments)


def in_bochs(folder, *arguments):
    return bochs.run(folder / "static_replay", *arguments, "alone")


QEMU = {"qemu-x86_64": "qemu-user"}
LANES = {
    "avx512": Lane("x86", "avx512 avx2 portable", in_bochs, bochs.PACKAGES),
    "neon": Lane(
        "arm",
        "neon portable",
        partial(in_qemu, "qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu"),
        {"qemu-aarch64": "qemu-user", "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu"},
    ),
    # These also show that the linker has let no newer instruction into what an older CPU runs.
    "avx2": Lane("x86", "avx2 portable", partial(in_qemu, "qemu-x86_64 -cpu Haswell"), QEMU),
    "portable": Lane("x86", "portable", partial(in_qemu, "qemu-x86_64 -cpu qemu64"), QEMU),
}


def build(name):
    """As an install does, except that a warning is an error."""
    folder, options = BUILDS / name, ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS=-Werror", *BUILD_OPTIONS[name]]
    expect(run("cmake", "-S", ROOT / "tests/sanitize", "-B", folder, *options))
    expect(run("cmake", "--build", folder, "--parallel", "2", "--target", "replay", "static_replay"))
    return folder


def write_dumps(folder):
    """Returns, for each dump, what it shows and the exit code that it must bring."""
    dumps = []
    for name, values in scenarios.WRONG_RESULTS.items():
        with dumping(path := folder / f"dump{len(dumps)}") as kernels:
            scenarios.wrong_result(kernels, *values)
        dumps.append((path, f"caught the planted {name}", DIFFERS))
    for dtype in DTYPES:
        with dumping(path := folder / f"dump{len(dumps)}", scenarios.RoomyKernels) as kernels:
            scenarios.everything(kernels, folder / "model", dtype)
        dumps.append((path, f"the same bits as this CPU's {kernels.isa} in {dtype}", 0))
    return dumps


def replay(name, built, dump, shown, exit_code):
    lane = LANES[name]
    isa = lane.isas.split()[0]
    done = lane.replay(built.result(), dump, isa)
    expect(done, exit_code, f"this CPU has {lane.isas}\n")
    output = expect(done, exit_code, "a result differs" if exit_code else f"{isa}: ")
    counts = re.search(r"\d+ ops, \d+ regions compared", output)
    print(f"{name}: {shown}" + (f" ({counts[0]})" if counts else ""), flush=True)


def main():
    names = sys.argv[1:] or list(LANES)
    if not set(names) <= set(LANES):
        sys.exit(f"the lanes are {', '.join(LANES)}")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("the emulated lanes need Linux on x86-64")
    needed = {"cmake": "cmake", "g++": "g++"} | {k: v for name in names for k, v in LANES[name].packages.items()}
    if lacking := {package for file, package in needed.items() if not (shutil.which(file) or Path(file).is_file())}:
        sys.exit(f"install Debian's {' '.join(sorted(lacking))}, as tests/emulate/install.sh does")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(BUILD_OPTIONS) + 1) as executor:
        builds = {name: executor.submit(build, name) for name in {LANES[name].build for name in names}}
        dumps = write_dumps(Path(folder))
        jobs = [executor.submit(replay, name, builds[LANES[name].build], *dump) for name in names for dump in dumps]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
