"""Finds and loads the compiled kernels, and writes calls in the form that `src/abi.h` reads."""

import ctypes
import hashlib
import os
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

FILE_NAME = "libasyncllm_cpu.so"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SIGNATURES = {
    "asyncllm_op_bytes": (c_int64, []),
    "asyncllm_isa": (c_char_p, [c_int64]),
    "asyncllm_attention_scratch": (c_int64, [c_int64] * 5),
    "asyncllm_start_threads": (c_void_p, [c_int64]),
    "asyncllm_join_threads": (None, [c_void_p]),
    "asyncllm_run": (None, [c_int64, c_void_p, c_char_p, *[c_int64] * 4, c_void_p]),
}

# A tensor stands for its address, and None for a null one.
Field = Tensor | int | float | None


class Kind(IntEnum):
    PACK = 0
    EMBED = 1
    ADD_NORM = 2
    LINEAR = 3
    ROPE_WRITE_KV = 4
    ATTENTION = 5
    ACTIVATE = 6
    KEEP_ROWS = 7
    LORA_SHRINK = 8
    LORA_EXPAND = 9
    LOG_SOFTMAX = 10
    DRAW = 11
    COPY_KV = 12
    HEAD_NORM = 13
    SOFT_CAP = 14
    LORA_LOOKUP = 15
    PACK_INT8 = 16
    EMBED_INT8 = 17
    LINEAR_INT8 = 18


class Counts(NamedTuple):
    rows: int
    sequences: int
    logit_rows: int


class Calls:
    """An array of `Op`s, which keeps alive the tensors that they point into."""

    def __init__(self) -> None:
        self.fields: list[Sequence[Field]] = []
        self.encoded = b""
        self.seconds: ctypes.Array[ctypes.c_double] | None = None  # if set, a run adds each op's time to it

    def add(self, kind: Kind, dtype: torch.dtype, over_logit_rows: bool, *arguments: Field) -> None:
        fields = (kind, DTYPES.index(dtype), over_logit_rows, *arguments)
        form = "".join("d" if isinstance(field, float) else "q" for field in fields)
        words = struct.pack(form, *(_address(field) if isinstance(field, Tensor) else field or 0 for field in fields))
        self.fields.append(fields)
        self.encoded += words.ljust(op_bytes(), b"\0")


class Kernels:
    """One instruction set and one pool of threads. The GIL is released during a run."""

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

    def run(self, calls: Calls, counts: Counts) -> None:
        with self._lock:
            self._library.asyncllm_run(
                self._isa_index, self._pool, calls.encoded, len(calls.fields), *counts, calls.seconds
            )

    def run_beside(self, calls: Calls, counts: Counts) -> None:
        """On the calling thread alone, whatever the pool is doing."""
        self._library.asyncllm_run(self._isa_index, None, calls.encoded, len(calls.fields), *counts, calls.seconds)

    def close(self) -> None:
        with self._lock:
            self._pool = None
            self._join()


def _join_threads(owner: int, pool: int) -> None:
    if os.getpid() == owner:  # a forked child has none of the threads, and joining them would abort it
        _require().asyncllm_join_threads(pool)


def is_built() -> bool:
    """False after an install without a compiler, or when the library was built for another interface than this."""
    return _load() is not None


def supported_isas() -> list[str]:
    """Best first."""
    names: list[str] = []
    while name := _require().asyncllm_isa(len(names)):
        names.append(name.decode())
    return names


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"the CPU kernels need contiguous host tensors, not {tensor.stride()} on {tensor.device}")
    return tensor.data_ptr()


@cache
def op_bytes() -> int:
    return int(_require().asyncllm_op_bytes())


def _require() -> ctypes.CDLL:
    if (library := _load()) is None:
        raise RuntimeError("the CPU kernels are not built: install GCC or Clang, then reinstall asyncllm")
    return library


@cache
def _load() -> ctypes.CDLL | None:
    here = Path(__file__).parent
    abi = hashlib.sha256((here / "src/abi.h").read_bytes()).hexdigest()
    # When this file runs from a checkout, the library is with the installed package.
    for folder in (here, *(Path(entry, "asyncllm/ops/cpu") for entry in sys.path)):
        if not (folder / FILE_NAME).is_file():
            continue
        library = ctypes.CDLL(str((folder / FILE_NAME).absolute()))
        library.asyncllm_abi.restype = c_char_p
        if library.asyncllm_abi().decode() == abi:
            for name, (result, arguments) in _SIGNATURES.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
            return library
    return None
