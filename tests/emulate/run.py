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

import torch

from asyncllm.ops.cpu.abi import DTYPES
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
    replay: Callable  # given the build's folder, a dump, an instruction set and any peer
    packages: dict[str, str]  # Debian's, by a file or program that each brings
    float16_peer: str | None = None  # in float16, compare with this on the emulated CPU
    only_quantized: bool = False  # its other kernels are the very ones of another lane


class Dump(NamedTuple):
    path: Path
    dtype: torch.dtype | None = None
    planted: str | None = None


def in_qemu(command, folder, *arguments):
    return run(*command.split(), folder / "replay", *arguments)


def in_bochs(cpu, folder, dump, isa, *peer):
    return bochs.run(cpu, folder / "static_replay", dump, isa, "alone", *peer)


def on_arm(cpu):
    return partial(in_qemu, f"qemu-aarch64 -cpu {cpu} -L /usr/aarch64-linux-gnu")


QEMU = {"qemu-x86_64": "qemu-user"}
ARM = {"qemu-aarch64": "qemu-user", "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu"}
SKYLAKE, ICE_LAKE = partial(in_bochs, "corei7_skylake_x"), partial(in_bochs, "corei7_icelake_u")
LANES = {
    # Bochs 2.7 narrows a tie to float16 away from zero, at any vector width, where a real CPU picks the even one.
    "avx512": Lane("x86", "avx512 avx2 portable", SKYLAKE, bochs.PACKAGES, float16_peer="avx2"),
    "avx512_vnni": Lane("x86", "avx512_vnni avx512 avx2 portable", ICE_LAKE, bochs.PACKAGES, only_quantized=True),
    "neon": Lane("arm", "neon portable", on_arm("cortex-a53"), ARM),
    "neon_dot": Lane("arm", "neon_dot neon portable", on_arm("cortex-a76"), ARM, only_quantized=True),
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
    dumps = []
    for name, values in scenarios.WRONG_RESULTS.items():
        with dumping(path := folder / f"dump{len(dumps)}") as kernels:
            scenarios.wrong_result(kernels, *values)
        dumps.append(Dump(path, planted=name))
    for dtype in DTYPES:
        with dumping(path := folder / f"dump{len(dumps)}", scenarios.RoomyKernels) as kernels:
            scenarios.everything(kernels, folder / "model", dtype)
        dumps.append(Dump(path, dtype))
    with dumping(path := folder / f"dump{len(dumps)}") as kernels:
        scenarios.quantized_products(kernels)
    return [*dumps, Dump(path)]


def replay(name, built, dump):
    lane = LANES[name]
    isa = lane.isas.split()[0]
    peer = [lane.float16_peer] if lane.float16_peer and dump.dtype == torch.float16 else []
    done = lane.replay(built.result(), dump.path, isa, *peer)
    expect(done, DIFFERS if dump.planted else 0, f"this CPU has {lane.isas}\n")
    if dump.planted:
        shown = f"caught the planted {dump.planted}"
    else:
        counts = re.search(rf"^{isa}: (.*)", done.stdout, re.MULTILINE)[1]
        against = f"the emulated {peer[0]}" if peer else "this CPU"
        shown = f"the same bits as {against} in {dump.dtype or 'quantized products'} ({counts})"
    print(f"{name}: {shown}", flush=True)


def main():
    names = sys.argv[1:] or list(LANES)
    if not set(names) <= set(LANES):
        sys.exit(f"the lanes are {', '.join(LANES)}")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("the emulated lanes need Linux on x86-64")
    needed = {"cmake": "cmake", "g++": "g++"} | {k: v for name in names for k, v in LANES[name].packages.items()}
    if lacking := {package for file, package in needed.items() if not (shutil.which(file) or Path(file).is_file())}:
        sys.exit(f"install Debian's {' '.join(sorted(lacking))}, as scripts/install-emulators.sh does")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(BUILD_OPTIONS) + 1) as executor:
        builds = {name: executor.submit(build, name) for name in {LANES[name].build for name in names}}
        dumps = write_dumps(Path(folder))
        runs = [(name, dump) for name in names for dump in dumps if not (dump.dtype and LANES[name].only_quantized)]
        jobs = [executor.submit(replay, name, builds[LANES[name].build], dump) for name, dump in runs]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
