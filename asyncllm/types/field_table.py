"""Says what we do with each field of a checkpoint's JSON file, so that none which changes an answer is ignored."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FieldTable:
    """Lists every field that `transformers` reads from one file. It ignores any other field, and so do we."""

    honoured: Set[str] = frozenset()  # we apply these as `transformers` does
    harmless: Set[str] = frozenset()  # these can't change an answer, so we ignore them
    # We can't apply these. Each is accepted only if it is null, or has one of the listed values, which turn it off.
    refused: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.honoured or name in self.harmless or name in self.refused

    def __or__(self, other: "FieldTable") -> "FieldTable":
        """Where both class a field, `other` decides."""
        return FieldTable(
            {name for name in self.honoured if name not in other} | set(other.honoured),
            {name for name in self.harmless if name not in other} | set(other.harmless),
            {name: neutral for name, neutral in self.refused.items() if name not in other} | dict(other.refused),
        )

    def refusal(self, file: str, settings: Mapping[str, Any]) -> str | None:
        """An error message for the first refused field that `settings` turns on, or None if there is none."""
        for name, neutral in self.refused.items():
            if settings.get(name) not in (None, *neutral):
                return f"{file}: {name} = {settings[name]!r:.80} is not supported"
        return None
