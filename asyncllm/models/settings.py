"""Reads numbers out of config.json, and refuses by name those that make no sense."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.types.errors import StartupError


class CheckedSettings(NamedTuple):
    values: Mapping[str, Any]  # under Llama's names
    aliases: Mapping[str, str]  # from those to the family's own, which are the ones that an error must show

    def size(self, name: str, default: int | None = None) -> int:
        value = self.values.get(name, default)
        if not isinstance(value, int) or value < 1:
            raise StartupError(f"config.json: {self.aliases.get(name, name)} must be a positive integer, not {value!r}")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.values.get(name, default)
        if not isinstance(value, int | float) or not (value > 0 or value == default):
            raise StartupError(f"config.json: {self.aliases.get(name, name)} must be a positive number, not {value!r}")
        return float(value)
