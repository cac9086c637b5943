"""Compiles the .cu files at run time, so that users need no CUDA toolkit, and keeps the results on disk."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import nvrtc

from asyncllm.ops.cuda.runtime import Macros

KERNEL_FOLDER = Path(__file__).parent / "kernels"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def source_options(dtype: torch.dtype, macros: Macros = ()) -> list[str]:
    return ["-std=c++17", f"-DBFLOAT16={int(dtype == torch.bfloat16)}", *(f"-D{macro}" for macro in macros)]


def compile_cubin(source: Path, dtype: torch.dtype, arch: int, macros: Macros = ()) -> tuple[bytes, str]:
    """The machine code for sm_`arch`, and the compiler's warnings."""
    options = [*source_options(dtype, macros), f"-arch=sm_{arch}", f"-I{KERNEL_FOLDER}"]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        messages = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {source.name} for sm_{arch}: {messages}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), messages
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: Path, dtype: torch.dtype, arch: int, macros: Macros = ()) -> bytes:
    """The machine code from the cache on disk. If the cache is damaged or can't be written, we just compile again."""
    inputs = [path.read_bytes() for path in (source, *sorted(KERNEL_FOLDER.glob("*.cuh")))]
    options = source_options(dtype, macros)
    key = hashlib.sha256(repr((inputs, options, arch, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "asyncllm", "kernels", key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    cubin, _ = compile_cubin(source, dtype, arch, macros)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(file.name, path)
    return cubin


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {reply[0].name}")
    return reply[-1]
