"""Memory that one op's kernels pass between them."""

import math

import torch
from torch import Tensor

from asyncllm.ops.cuda.runtime import Runtime


class Workspace:
    """Every op is given the same memory, which grows to the most that any has needed."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blocks: list[Tensor] = []  # outgrown ones are kept too, since graphs hold their addresses

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if not self._blocks or len(self._blocks[-1]) < nbytes:
            self._blocks.append(self._runtime.allocate_device(nbytes))
        return self._blocks[-1][:nbytes].view(dtype).view(shape)

    def clear(self) -> None:
        self._blocks.clear()
