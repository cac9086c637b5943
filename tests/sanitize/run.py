"""`python -m tests.sanitize.run [LANE...]`: the CPU kernels under the sanitizers, with no Python in the process."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from asyncllm.ops.cpu.abi import DTYPES
from tests.sanitize import scenarios
from tests.sanitize.dump import dumping

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build/sanitize"
DIFFERS, ADDRESS, UNDEFINED, THREAD = 3, 41, 42, 43
# These replace the caller's, which might name suppressions.
OPTIONS = {
    "ASAN_OPTIONS": f"exitcode={ADDRESS}:detect_leaks=1:detect_stack_use_after_return=1",
    "LSAN_OPTIONS": "",
    "UBSAN_OPTIONS": f"exitcode={UNDEFINED}:print_stacktrace=1",
    "TSAN_OPTIONS": f"exitcode={THREAD}:halt_on_error=1",
}


class Fault(NamedTuple):
    plant: Callable
    exit_code: int
    report: str  # a sanitizer that fails to start exits with the same code


class Lane(NamedTuple):
    flags: str
    bypass: bool
    faults: list[Fault]


# GCC 12 takes the address sanitizer's stack frames to be aligned for AVX-512, which they are not, and its own moves
# then crash. This turns them into unaligned moves. Our misaligned accesses are still caught, as the lane proves.
UNALIGNED_MOVES = " -Wa,-muse-unaligned-vector-move" * (platform.machine() == "x86_64")

# Each copy that inlining or unrolling makes of an access gets checks of its own. Compiling those takes far longer than
# running without them, so this also empties the attribute that forces inlining.
UNOPTIMIZED = "-O0 -g1 -Dalways_inline="

WRONG_RESULT = Fault(scenarios.wrong_result, DIFFERS, "a result differs")
LANES = {
    "address": Lane(
        "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" + UNALIGNED_MOVES,
        bypass=True,
        faults=[
            Fault(scenarios.overrun, ADDRESS, "124-byte region"),
            Fault(scenarios.misaligned_weights, UNDEFINED, "misaligned address"),
            WRONG_RESULT,
        ],
    ),
    "thread": Lane(
        "-fsanitize=thread", bypass=False, faults=[Fault(scenarios.race, THREAD, "data race"), WRONG_RESULT]
    ),
}


def run(*command):
    return subprocess.run(
        command, env=os.environ | OPTIONS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def expect(done, exit_code=0, report=""):
    if done.returncode != exit_code or report not in done.stdout:
        wanted = f"{exit_code} and {report!r}" if report else exit_code
        sys.exit(f"{done.stdout}\n{' '.join(map(str, done.args))}: exit code {done.returncode}, expected {wanted}")
    return done.stdout


def build(name):
    """Returns the command that replays a dump."""
    folder = BUILDS / name
    expect(run("cmake", "-S", HERE, "-B", folder, f"-DCMAKE_CXX_FLAGS={UNOPTIMIZED} {LANES[name].flags}"))
    expect(run("cmake", "--build", folder, "--parallel"))
    # The sanitizers can't always map their shadow memory in a randomised address space. Some containers forbid this.
    fixed = ["setarch", platform.machine(), "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    return [*(fixed if allowed else []), folder / "replay"]


def run_lane(name):
    lane, replay = LANES[name], build(name)
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "dump")
        for fault in lane.faults:
            with dumping(dump) as kernels:
                fault.plant(kernels)
            expect(run(*replay, dump), fault.exit_code, fault.report)
            print(f"{name}: caught the planted {fault.plant.__name__.replace('_', ' ')}", flush=True)
        for dtype in DTYPES:
            with dumping(dump) as kernels:
                scenarios.model_steps(kernels, Path(folder, "model"), dtype, lane.bypass)
            print(f"{name}: clean in {dtype} ({'; '.join(expect(run(*replay, dump)).splitlines()[1:])})", flush=True)


def main():
    names = sys.argv[1:] or list(LANES)
    if not set(names) <= set(LANES):
        sys.exit(f"the lanes are {' and '.join(LANES)}")
    with ThreadPoolExecutor() as executor:
        list(executor.map(run_lane, names))


if __name__ == "__main__":
    main()
