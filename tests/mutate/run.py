"""`python -m tests.mutate.run [NAME...]`: remove each guard in a copy of the tree, and see its test fail.

A name may be the start of several, such as `key`. The same tests must first pass in a copy with every guard in place.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from asyncllm.capi.files import find_library
from asyncllm.ops.cpu.library import source_digest
from tests import lmcache_server, redis_server
from tests.isolation import ROOT, borrowing_python, copy_checkout, environment
from tests.mutate.guards import GUARDS
from tests.mutate.witness import REPORT

NATIVE = "ops/cpu/src"
LIBRARY = "ops/cpu/libasyncllm_cpu.so"


class NoProofError(Exception):
    """The run says nothing in the guard's favour."""


def build_library(tree):
    """Only the portable kernels, and lightly optimized: a sixth of the real build's time."""
    source = tree / NATIVE
    defined = {
        "SOURCE_DIGEST": f'"{source_digest(source)}"',
        "ISA": "portable",
        "KERNELS": "portable_kernels",
        "VEC_HEADER": '"vec_portable.h"',
        "DOTS_HEADER": '"dots_portable.h"',
    }
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing"]
    command += [f"-DASYNCLLM_{name}={value}" for name, value in defined.items()]
    done = subprocess.run([*command, *source.glob("*.cpp"), "-o", tree / LIBRARY], capture_output=True, text=True)
    if done.returncode:
        raise NoProofError(f"the build failed:\n{done.stderr}")


def run_tests(python, tree, tests, *options):
    """Gives the witness's report and pytest's output, once it is clear that only the copy's code ran."""
    command = [python, "-B", "-m", "pytest", "-q", "-p", "tests.mutate.witness", "--timeout=120", *options, *tests]
    variables = environment(PYTEST_DEBUG_TEMPROOT=str(tree))
    done = subprocess.run(command, cwd=tree, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode not in (0, 1) or not (tree / REPORT).exists():
        raise NoProofError(f"pytest ended with status {done.returncode}:\n{done.stdout}")
    report = json.loads((tree / REPORT).read_text())
    (tree / REPORT).unlink()
    if strangers := [file for file in report["loaded"] if not Path(file).is_relative_to(tree)]:
        raise NoProofError(f"the tests loaded code from outside the copy: {strangers}")
    return report, done.stdout


def check_intact(python, tree, tests):
    report, output = run_tests(python, tree, tests)
    if {result["outcome"] for result in report["results"]} != {"passed"}:
        raise NoProofError(f"not every test passes with its guard in place:\n{output}")


def check_caught(python, tree, guard):
    """Spoils `tree`, and gives the test's complaint."""
    file = tree / guard.file
    file.write_text(guard.removed_from(file.read_text()))
    if is_native := guard.file.startswith(NATIVE):
        build_library(tree)
    report, output = run_tests(python, tree, [guard.test], "--exitfirst")
    if (is_native or file.suffix == ".py") and str(tree / LIBRARY if is_native else file) not in report["loaded"]:
        raise NoProofError(f"the test never loaded {guard.file}:\n{output}")
    for result in report["results"]:
        if (result["when"], result["outcome"]) == ("call", "failed"):
            return result["cause"]
    raise NoProofError(f"{guard.test} did not fail for want of it:\n{output}")


def prove(guards, folder):
    """Gives the number of guards that stay unproved."""
    python, intact = borrowing_python(folder / "venv"), copy_checkout(folder / "intact")
    build_library(intact)
    shutil.copy(find_library(), intact / "asyncllm/capi")
    # Some tests run these.
    for installed in (redis_server.HOME, lmcache_server.VENV, ROOT / ".venv-quantizers", ROOT / ".venv-llama"):
        (intact / installed.name).symlink_to(installed)

    def copy(name):
        return shutil.copytree(intact, folder / name, symlinks=True)

    def is_caught(guard):
        try:
            verdict = f"caught    {guard.name:<23} {check_caught(python, copy(guard.name), guard)[:80]}"
        except (NoProofError, LookupError) as error:
            verdict = f"UNPROVED  {guard.name:<23} {error}"
        print(verdict, flush=True)
        return verdict.startswith("caught")

    tests = {guard.test for guard in guards}
    on_cuda = {test for test in tests if test.startswith("tests/cuda/")}  # these need a process of their own
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        groups = filter(None, (tests - on_cuda, on_cuda))
        for run in [pool.submit(check_intact, python, copy(str(i)), sorted(one)) for i, one in enumerate(groups)]:
            run.result()
        print(f"With every guard in place, their {len(tests)} tests pass.", flush=True)
        return list(pool.map(is_caught, guards)).count(False)


def main(names):
    if unknown := [name for name in names if not any(guard.name.startswith(name) for guard in GUARDS)]:
        sys.exit(f"No guard is called {', '.join(unknown)}. Choose from {', '.join(guard.name for guard in GUARDS)}")
    guards = [guard for guard in GUARDS if guard.name.startswith(tuple(names) or "")]
    with tempfile.TemporaryDirectory(prefix="asyncllm-mutate-") as folder:
        try:
            unproved = prove(guards, Path(folder).resolve())
        except NoProofError as error:
            sys.exit(str(error))
    print(f"{len(guards) - unproved} of {len(guards)} removals were caught.")
    sys.exit(bool(unproved))


if __name__ == "__main__":
    main(sys.argv[1:])
