"""The decorator and the compiler options that all our Triton kernels share."""

from collections.abc import Callable
from typing import TypeVar, cast

import triton

from asyncllm.ops.cuda.runtime import Runtime

Kernel = TypeVar("Kernel", bound=Callable[..., object])


def jit(*varying: str) -> Callable[[Kernel], Kernel]:
    """`triton.jit`. The integers named in `varying` change from step to step, and must not cause a recompile."""
    return cast(Callable[[Kernel], Kernel], triton.jit(do_not_specialize=varying))


def common_options(runtime: Runtime) -> dict[str, int]:
    """Fusing of multiply-adds is turned off, because two variants of a kernel could otherwise round differently."""
    return {"OVERLAP": runtime.overlaps_launches, "launch_pdl": runtime.overlaps_launches, "enable_fp_fusion": False}
