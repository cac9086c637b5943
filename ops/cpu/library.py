"""Finds and loads the compiled kernels, and runs ops on them."""

import ctypes
import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from ctypes import c_char_p, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from asyncllm.ops.cpu.abi import SOURCES, Op
from asyncllm.ops.errors import UnsupportedError

FILE_NAME = "libasyncllm_cpu.so"
_SIGNATURES = {
    "asyncllm_isa": (c_char_p, [c_int64]),
    "asyncllm_attention_scratch": (c_int64, [c_int64] * 5),
    "asyncllm_start_threads": (c_void_p, [c_int64]),
    "asyncllm_join_threads": (None, [c_void_p]),
    "asyncllm_run": (None, [c_int64, c_void_p, c_char_p, *[c_int64] * 5, c_void_p]),
}


class Counts(NamedTuple):
    """The sizes of one run. Each op says whether it runs over `rows`, `logit_rows`, or those that are not pooled."""

    rows: int
    sequences: int = 0
    logit_rows: int = 0
    pooled_rows: int = 0


class OpArray:
    """The ops of one native call. Holding them keeps alive the tensors that they point into."""

    def __init__(self, *ops: Op) -> None:
        self.ops = ops
        self.encoded = b"".join(op.encoded for op in ops)


class NativeKernels:
    """The library, with one instruction set and one pool of threads. The GIL is released during a run."""

    def __init__(self, threads: int, isa: str | None) -> None:
        isas = supported_isas()
        if isa is not None and isa not in isas:
            raise ValueError(f"the instruction set must be one of {', '.join(isas)} on this CPU, not {isa!r}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.isa = isa or isas[0]
        self.threads = threads
        self._isa_index = isas.index(self.isa)
        self._library = _require()
        self._lock = threading.Lock()
        self._pool = self._library.asyncllm_start_threads(threads)
        if not self._pool:
            raise OSError(f"can't start {threads} threads")
        self._join = weakref.finalize(self, _join_threads, os.getpid(), self._pool)
        self._join.atexit = False  # a daemon thread may still be in a step

    def attention_scratch(self, queries: int, context: int, head_size: int) -> int:
        return int(self._library.asyncllm_attention_scratch(self._isa_index, queries, context, head_size, self.threads))

    def run(self, array: OpArray, counts: Counts, seconds: "ctypes.Array[c_double] | None" = None) -> None:
        """If `seconds` is given, each op's time is added to its entry."""
        with self._lock:
            self._library.asyncllm_run(self._isa_index, self._pool, array.encoded, len(array.ops), *counts, seconds)

    def run_beside(self, array: OpArray, counts: Counts) -> None:
        """Run on the calling thread alone, without waiting for a step that is using the pool."""
        self._library.asyncllm_run(self._isa_index, None, array.encoded, len(array.ops), *counts, None)

    def close(self) -> None:
        with self._lock:
            self._pool = None
            self._join()


def _join_threads(owner: int, pool: int) -> None:
    if os.getpid() == owner:  # a forked child has none of the threads, and joining them would abort it
        _require().asyncllm_join_threads(pool)


def is_built() -> bool:
    """False after an install without a compiler. A library that is out of date raises `UnsupportedError`."""
    return _load() is not None


def supported_isas() -> list[str]:
    """The instruction sets that this CPU has, the fastest first."""
    names: list[str] = []
    while name := _require().asyncllm_isa(len(names)):
        names.append(name.decode())
    return names


def source_digest(sources: Path) -> str:
    """A digest of the C++ sources and the build flags. `src/build.cmake` puts the same one in the library."""
    names = sorted(file.name for file in sources.iterdir() if file.suffix in (".h", ".cpp", ".cmake"))
    listing = "".join(f"{name} {hashlib.sha256((sources / name).read_bytes()).hexdigest()}\n" for name in names)
    return hashlib.sha256(listing.encode()).hexdigest()


def find_library(folders: Iterable[Path], sources: Path) -> ctypes.CDLL | None:
    """The first library that was built from `sources`, or None if there is no library at all."""
    files = [file.absolute() for folder in folders if (file := folder / FILE_NAME).is_file()]
    digest = source_digest(sources)
    for file in files:
        library = ctypes.CDLL(str(file))
        library.asyncllm_abi.restype = c_char_p
        if library.asyncllm_abi().decode() == digest:
            for name, (result, arguments) in _SIGNATURES.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
            return library
    if files:
        remedy = "rebuild it with `make install` in a checkout, or else reinstall asyncllm"
        raise UnsupportedError(f"{files[0]} was not built from the sources now in {sources}: {remedy}")
    return None


def _require() -> ctypes.CDLL:
    if (library := _load()) is None:
        raise RuntimeError("the CPU kernels are not built: install GCC or Clang, then reinstall asyncllm")
    return library


@cache
def _load() -> ctypes.CDLL | None:
    # When this file runs from a checkout, the library lies with the installed package.
    return find_library([SOURCES.parent, *(Path(entry, "asyncllm/ops/cpu") for entry in sys.path)], SOURCES)
