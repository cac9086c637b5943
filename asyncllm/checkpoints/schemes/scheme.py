"""What a checkpoint's config says about its quantized weights."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.encoding import CODE_BITS, GROUP, SPANS
from asyncllm.ops.formats.stored import QuantizedWeight

ALL = -1  # as a number of rows or inputs: all that the matrix has
Size = Annotated[int, msgspec.Meta(gt=0)]
Settings = Mapping[str, Any]
_Parsed = TypeVar("_Parsed")
_LABELS = {("fp4", 1, 16): "NVFP4", ("fp4", 1, 32): "MXFP4", ("fp8", 1, 32): "MXFP8"}


class UnsupportedSettingError(Exception):
    def __init__(self, name: str, value: object, reason: str = "") -> None:
        super().__init__(f"{name} = {value!r:.80} is not supported{': ' if reason else ''}{reason}")


@dataclass(frozen=True)
class Variant:
    """One way in which a module may be stored. A tile of `rows` by `inputs` weights shares a scale."""

    codes: str  # a key of CODE_BITS
    rows: int = 1
    inputs: int = ALL
    symmetric: bool = True  # it needs no zero points

    def __post_init__(self) -> None:
        if self.codes not in CODE_BITS:
            raise UnsupportedSettingError("the weights' type", self.codes)
        least = GROUP if self.codes in ("int5", "fp8") else SPANS[0]  # as `Encoding` allows
        if self.inputs != ALL and (self.inputs < 1 or self.inputs % least):
            raise UnsupportedSettingError("group_size", self.inputs, f"it must be a multiple of {least}, or -1")

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def label(self) -> str:
        tile = self.codes, self.rows, self.inputs
        return _LABELS.get(tile, self.codes.upper())

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """How many tiles a matrix has in each direction."""
        rows, columns = self.tile(outputs, inputs)
        return -(-outputs // rows), -(-inputs // columns)

    def tile(self, outputs: int, inputs: int) -> tuple[int, int]:
        return (
            outputs if self.rows == ALL else min(self.rows, outputs),
            inputs if self.inputs == ALL else min(self.inputs, inputs),
        )


class Scheme(NamedTuple):
    method: str  # for people to read
    variants: tuple[Variant, ...]
    read: Callable[[ModuleTensors, tuple[Variant, ...]], QuantizedWeight | None]  # None if the module has floats

    @property
    def name(self) -> str:
        """The method and the weights' types, such as "ModelOpt NVFP4 FP8"."""
        return " ".join(dict.fromkeys([*self.method.split(), *(variant.label for variant in self.variants)]))


def parse(settings: Settings, into: type[_Parsed]) -> _Parsed:
    """Fields that `into` lacks are ignored, and a null stands for the default."""
    return msgspec.convert({name: value for name, value in settings.items() if value is not None}, into)


def require_off(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise UnsupportedSettingError(name, settings[name])


def require_one_of(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in (choices := list(choices)):
        raise UnsupportedSettingError(name, value, f"it must be one of {', '.join(map(str, choices))}")
