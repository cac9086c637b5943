"""Chooses a device and a back end."""

import logging
import os
import re
from pathlib import Path

import torch

from asyncllm.ops.backend import Ops
from asyncllm.ops.cpu import library
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.reference.backend import ReferenceOps

logger = logging.getLogger(__name__)

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def select_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UnsupportedError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not _has_gpu()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "the driver offers no GPU (see nvidia-smi)" if torch.version.cuda else "this torch has no CUDA"
        raise UnsupportedError(f"CUDA is not usable: {cause}. Install a CUDA build of torch, or pass --device cpu")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise UnsupportedError(f"there is no {name}: this machine has {torch.cuda.device_count()} visible GPUs")
    return torch.device("cuda", index)


def select_dtype(name: str, stored: str | None, device: torch.device) -> torch.dtype:
    """`auto` keeps the checkpoint's own type, except that on a GPU float32 becomes bfloat16."""
    if name == "auto":
        dtype = DTYPES.get(stored or "", torch.float32)
        return torch.bfloat16 if dtype == torch.float32 and device.type == "cuda" else dtype
    if name not in DTYPES:
        raise UnsupportedError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES[name]


def select_ops(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    exact: bool | None = None,
    graphs: bool = True,
    threads: int | None = None,
) -> Ops:
    if backend not in ("auto", "reference"):
        raise UnsupportedError(f"backend must be auto or reference, not {backend!r}")
    if backend == "auto" and device.type == "cuda":
        try:
            from asyncllm.ops.cuda.backend import CudaOps
            from asyncllm.ops.cuda.driver import DriverRuntime
        except ModuleNotFoundError as error:
            remedy = "install asyncllm with its cuda extra (pip install '.[cuda]'), or pass --device cpu"
            raise UnsupportedError(f"the CUDA back end needs {error.name}: {remedy}") from error
        return CudaOps(DriverRuntime(device), dtype, exact=bool(exact), graphs=graphs)
    if backend == "auto":
        if library.is_built():
            return CpuOps(dtype, threads)
        logger.warning(
            "THE NATIVE CPU KERNELS ARE NOT BUILT: running on the reference back end, which is many times slower "
            "and not bit-exact. Install a C++ compiler, then reinstall asyncllm."
        )
    if exact:
        raise UnsupportedError(
            "the reference back end is not exact, as --exact and a draft model need: use the native kernels"
        )
    return ReferenceOps(dtype, device)


def _has_gpu() -> bool:
    """True also for a GPU that this torch can't use, so that it is an error and not a silent run on the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return torch.cuda.is_available() or (visible and any(Path("/dev").glob("nvidia[0-9]*")))
