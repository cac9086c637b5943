"""Takes checked values from a GGUF file's metadata, and keeps track of the keys that nothing has taken."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.types.errors import StartupError

# No real model comes near this in any size. Tables are made by these sizes, so a larger claim is refused.
MAX_SIZE = 1 << 24


class Keys:
    """The keys that start with `prefix`, by the rest of their names. A key that has no default must be there."""

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self._label = f"{file.path}: {prefix}"
        self._all = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        self._taken: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._all

    def take(self, key: str, default: object, wording: str, accepts: Callable[[Any], bool]) -> Any:
        if key not in self._all:
            if default is None:
                raise StartupError(f"{self._label}{key} is missing")
            return default
        if not accepts(value := self._all[key]):
            raise StartupError(f"{self._label}{key} must be {wording}, not {value!r:.80}")
        self._taken.add(key)
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        wording = f"an integer from {least} to {most}"
        return int(self.take(key, default, wording, lambda value: type(value) is int and least <= value <= most))

    def count(self, key: str) -> int:
        """How many there are of something that a model may lack."""
        return self.size(key, 0, least=0)

    def sizes(self, key: str, layers: int, default: int | None = None, least: int = 1) -> list[int]:
        """A size for each layer. The file may give one for them all."""

        def accepts(value: object) -> bool:
            sizes = value if isinstance(value, list) else [value] * layers
            return len(sizes) == layers and all(type(size) is int and least <= size <= MAX_SIZE for size in sizes)

        value = self.take(key, default, f"an integer from {least} to {MAX_SIZE}, or {layers} of them", accepts)
        return value if isinstance(value, list) else [value] * layers

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that the stored float32 stands for: 0.6, and not 0.6000000238."""
        value = self.take(key, default, "a finite number, and not negative", _is_number)
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.take(key, default, "true or false", lambda value: value in (False, True)))

    def allow(self, key: str, *values: object) -> None:
        """Refuses the key if it is there with another value."""
        if key in self._all and self._all[key] not in values:
            raise StartupError(self._unsupported(key))
        self._taken.add(key)

    def ignore(self, *keys: str) -> None:
        self._taken.update(keys)

    def refusal(self, neutral: Mapping[str, object], harmless: tuple[str, ...]) -> str | None:
        """An error message for the first key that is left, unless it is harmless or has its neutral value."""
        for key, value in self._all.items():
            if key not in self._taken and key not in harmless and value != neutral.get(key):
                return self._unsupported(key)
        return None

    def _unsupported(self, key: str) -> str:
        return f"{self._label}{key} = {self._all[key]!r:.80} is not supported"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and 0 <= value < 1e38
