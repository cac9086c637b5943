"""Reads numbers out of config.json, and refuses by name those that make no sense."""

from collections.abc import Mapping, Sequence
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

    def count(self, name: str) -> int:
        """A size that may be 0, as it is when it is left out."""
        if not isinstance(value := self.values.get(name, 0), int) or value < 0:
            name = self.aliases.get(name, name)
            raise StartupError(f"config.json: {name} must be 0 or a positive integer, not {value!r:.80}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name, default)
        if not isinstance(value, int | float) or not (value > 0 or value == default):
            raise StartupError(f"config.json: {self.aliases.get(name, name)} must be a positive number, not {value!r}")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if name in self.values else None

    def for_layer(self, name: str, layer: int) -> "CheckedSettings":
        """These settings, with a list that has an entry for each layer replaced by this layer's entry."""
        entries, layers = self.values.get(name), self.size("num_hidden_layers")
        if not isinstance(entries, list) or len(entries) < layers:
            raise StartupError(
                f"config.json: {name} must list a value for each of {layers} layers, not {entries!r:.80}"
            )
        return self._replace(values={**self.values, name: entries[layer]})

    def choice(self, name: str, choices: Sequence[object]) -> Any:
        if (value := self.values.get(name)) not in choices:
            listed = ", ".join(map(repr, choices))
            raise StartupError(
                f"config.json: {self.aliases.get(name, name)} = {value!r:.80} is not supported; these are: {listed}"
            )
        return value
