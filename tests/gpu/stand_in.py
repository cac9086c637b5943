"""A stand-in for a GPU, on which the tests themselves can be tried. It proves nothing about the kernels.

The CUDA back end runs as usual, with its refusals, its 16-bit activations and its graphs, but its launches go nowhere.
After each op, `reference` computes the result. So a test that fails here would fail on a GPU with sound kernels too.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from asyncllm.ops import select
from asyncllm.ops.cuda import backend, driver
from asyncllm.ops.profile import GPU_PROFILE
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.ops.selftest.trials import OP_NAMES
from asyncllm.ranks import local
from tests.cuda.host import HostRuntime

SHAPE_DEPENDENT = {"linear", "einsum", "matmul", "sum", "mean", "softmax", "log_softmax"}
SHAPE_DEPENDENT |= {"exp", "gelu", "sigmoid", "silu", "softplus", "tanh"}


class ComputeInFloat64(TorchFunctionMode):
    """Some of torch's last bits depend on the batch's shape. In float64, those are lost on the way back to float32."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        is_narrow = [isinstance(one, torch.Tensor) and one.dtype == torch.float32 for one in arguments]
        if function.__name__ not in SHAPE_DEPENDENT or not any(is_narrow):
            return function(*arguments, **named or {})
        wide = [one.double() if narrow else one for one, narrow in zip(arguments, is_narrow, strict=True)]
        return function(*wide, **named or {}).float()


class StandInRuntime(HostRuntime):
    def __init__(self, device):
        super().__init__()
        self._is_warming_up = False

    def launch(self, *_):
        pass

    def launch_triton(self, *_):
        pass

    @contextmanager
    def on_capture_stream(self):
        self._is_warming_up = True
        try:
            yield
        finally:
            self._is_warming_up = False

    def compute(self, op):
        """The steps that only compile the kernels are large, and nothing reads their results."""

        def run():
            with ComputeInFloat64():
                op()

        if self._captured is not None or not self._is_warming_up:
            self._submit(run)


class StandInOps(backend.CudaOps):
    def profile(self, weights=None):
        return GPU_PROFILE

    def call(self, function, *tensors):
        self.runtime.compute(partial(function, *tensors))

    def _multiply(self, x, matrix, grouping, out):
        """As if exact, since the other way is a product of cuBLAS's that a CPU lacks."""
        exact, self.exact = self.exact, True
        super()._multiply(x, matrix, grouping, out)
        self.exact = exact


def _followed_by_reference(name):
    def op(self, *arguments, **named):
        getattr(super(StandInOps, self), name)(*arguments, **named)
        self.runtime.compute(partial(getattr(ReferenceOps, name), *arguments, **named))

    return op


for _name in OP_NAMES:
    setattr(StandInOps, _name, _followed_by_reference(_name))


def install(patch):
    """From here on, an engine in this process that asks for a GPU gets the stand-in."""
    gpus = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0, device_count=lambda: 2)
    for module in (select, local):
        patch.setattr(module, "torch", SimpleNamespace(**vars(torch) | {"cuda": gpus}))
    patch.setattr(select, "ReferenceOps", lambda dtype, device: ReferenceOps(dtype))
    patch.setattr(driver, "DriverRuntime", StandInRuntime)
    patch.setattr(backend, "CudaOps", StandInOps)
    for name in ("failing_ops", "failing_checks", "failing_quantized_ops"):  # they would compare it with itself
        patch.setattr(backend, name, lambda *_: [])
