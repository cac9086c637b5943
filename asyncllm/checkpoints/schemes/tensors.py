"""The tensors of one module, each checked before it is read."""

from collections.abc import Collection

from torch import Tensor

from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.types.errors import StartupError

# These say how to round activations and KV. They are ignored, since the weights mean the same without them.
_FOR_ACTIVATIONS = {
    *(f"{one}_{part}" for one in ("input", "output") for part in ("scale", "global_scale", "zero_point")),
    *("activation_scale", "input_scale_ub", "q_scale", "k_scale", "v_scale", "kv_scale", "k_bias", "v_bias"),
    *("input_quantizer._amax", "output_quantizer._amax"),
}
_READ_AS_FLOATS = {"weight", "bias", "e_score_correction_bias"}  # the last is a router's


class ModuleTensors:
    def __init__(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> None:
        self.name, self.outputs, self.inputs = module, outputs, inputs
        self._checkpoint, self._parts = checkpoint, checkpoint.parts_of(module)
        self._unused = self._parts - _READ_AS_FLOATS - _FOR_ACTIVATIONS

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def dtype(self, part: str) -> str:
        return self._checkpoint.describe(f"{self.name}.{part}")[0]

    def shape(self, part: str) -> tuple[int, ...]:
        return self._checkpoint.describe(f"{self.name}.{part}")[1]

    def expect(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """Check a tensor's type, and its shape if any are given. That counts as using it."""
        dtype, shape = self._checkpoint.describe(f"{self.name}.{part}")
        if dtype not in dtypes:
            raise self.refusal(part, f"is {dtype}, but must be {' or '.join(dtypes)}")
        if shapes and shape not in shapes:
            needed = " or ".join(str(list(one)) for one in dict.fromkeys(shapes))
            raise self.refusal(part, f"has shape {list(shape)}; config.json needs {needed}")
        self._unused.discard(part)

    def read(self, part: str, *index: slice) -> Tensor:
        return self._checkpoint.copy(f"{self.name}.{part}", *index)

    def shared_rows(self, part: str) -> slice | None:
        """Its rows in a tensor that holds an expert's gate and up projection together, if it is from such a one."""
        stacked = self._checkpoint.expert_parts.get(f"{self.name}.{part}")
        return stacked.rows if stacked else None

    def refuse_unused(self) -> None:
        if self._unused:
            raise self.refusal(min(self._unused), "is not supported, and the answers would be wrong without it")

    def refusal(self, part: str, fault: str) -> StartupError:
        return StartupError(f"tensor {self._checkpoint.label(f'{self.name}.{part}')} {fault}")
