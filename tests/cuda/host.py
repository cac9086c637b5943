"""A CUDA runtime without a GPU: the .cu files run through shim.h, and the Triton kernels in its interpreter."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER, source_options
from asyncllm.ops.cuda.runtime import PackedArguments

SANITIZE_VARIABLE = "ASYNCLLM_TEST_SANITIZE"
LAUNCH_FAULTS = {
    1: "the arguments do not match the parameters",
    2: "the grid is not valid",
    3: "a block deadlocked",
    4: "it did not wait for the previous kernel",
}
_build_folder = tempfile.TemporaryDirectory()  # until exit, so that a sanitizer's report can name functions
_interpreter_lock = threading.Lock()  # Triton's interpreter patches its own modules while it runs


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\([^)]+\)\s+)?(\w+)\(", source.read_text())


def run_compiler(dtype, macros, arguments, text=""):
    flags = [*source_options(dtype, macros), "-std=c++20", "-O1", "-g1", "-fPIC", "-fno-strict-aliasing"]
    # A misaligned 16-byte access is a fault on a GPU too.
    checks = os.environ.get(SANITIZE_VARIABLE, "alignment")
    flags += [f"-fsanitize={checks}", "-fno-sanitize-recover=all", f"-I{KERNEL_FOLDER}"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(["g++", *flags, *arguments], input=text.encode(), env=environment, check=True)


@functools.cache
def precompiled_shim(dtype):
    """There is a build for each encoding and tile, and parsing the shim's headers would be most of its time."""
    header = Path(shutil.copy(Path(__file__).with_name("shim.h"), tempfile.mkdtemp(dir=_build_folder.name)))
    run_compiler(dtype, (), ["-x", "c++-header", header])
    return header


@functools.cache
def build(source, dtype, macros):
    unit = f'#include "{precompiled_shim(dtype)}"\n#include "{source}"\n'
    unit += "".join(f"EXPORT_KERNEL({name})\n" for name in kernel_names(source))
    library = Path(tempfile.mkdtemp(dir=_build_folder.name), "kernels.so")
    run_compiler(dtype, macros, ["-shared", "-x", "c++", "-", "-o", library], unit)
    return ctypes.CDLL(str(library))


def tensor_core_dot(builder, left, right, accumulator, *_):
    """Adds 16 exact products at a time, in order. The interpreter's own dot is BLAS, whose order varies by row."""
    total = accumulator.data
    for first in range(0, left.data.shape[1], 16):
        step = slice(first, first + 16)
        total = (total + left.data[:, step].astype(np.float64) @ right.data[step].astype(np.float64)).astype(np.float32)
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


@contextlib.contextmanager
def quick_interpreter():
    """Most of its time would go to patching Triton again at each call, and to overflow checks that it never reads."""
    patch_language, patched, builder = interpreter._patch_lang, set(), interpreter.interpreter_builder

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    with (
        _interpreter_lock,
        patch.object(interpreter, "_patch_lang", patch_once),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter.InterpreterBuilder, "create_dot", tensor_core_dot),
    ):
        yield


class PassedFence:
    def query(self):
        return True

    def synchronize(self):
        pass


class HostRuntime:
    """Counts allocations. A capture keeps its launches with their very addresses, as a graph does."""

    device = torch.device("cpu")
    multiprocessors = 4
    shared_memory_bytes = 99 << 10
    has_tensor_accelerator = True
    overlaps_launches = False

    def __init__(self, kernel_folder=KERNEL_FOLDER):
        self.counts = Counter()
        self._kernel_folder = kernel_folder
        self._captured = None

    def allocate_device(self, nbytes):
        self.counts["allocations in a capture" if self._captured is not None else "allocations"] += 1
        return torch.full((nbytes,), 0xFF, dtype=torch.uint8)  # NaN in every float type

    allocate_pinned = allocate_device

    def launch(self, kernel, dtype, grid, threads, arguments, macros=()):
        file, name = kernel.split(".")
        function = getattr(build(self._kernel_folder / f"{file}.cu", dtype, macros), f"launch_{name}")
        kinds = "".join("f" if isinstance(one, float) else "i" if isinstance(one, int) else "p" for one in arguments)
        packed = PackedArguments(arguments)

        def run():
            fault = function(*grid, threads, ctypes.c_void_p(packed.address), kinds.encode())
            assert not fault, f"{kernel}: {LAUNCH_FAULTS[fault]}"

        self._submit(run)

    def launch_triton(self, kernel, grid, arguments, options):
        def run():
            with quick_interpreter():
                kernel[grid](*arguments, **options)

        self._submit(run)

    def fence(self, spin=False):
        assert self._captured is None, "an event can't be waited for inside a capture"
        return PassedFence()

    def use_step_stream(self):
        pass

    def on_copy_stream(self, direction):
        return contextlib.nullcontext()

    def on_capture_stream(self):
        return contextlib.nullcontext()

    def capture(self, launches):
        self._captured = captured = []
        try:
            launches()
        finally:
            self._captured = None

        def replay():
            self.counts["replays"] += 1
            for run in captured:
                run()

        return replay

    def _submit(self, run):
        if self._captured is None:
            run()
        else:
            self._captured.append(run)
