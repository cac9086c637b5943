"""Classes the fields of a checkpoint's file, so that none which changes an answer is ignored."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FieldTable:
    """Every field that `transformers` reads from the file. It ignores any other, and so do we."""

    honoured: Set[str]
    harmless: Set[str]
    refused: Mapping[str, tuple[object, ...]]  # each with the values, besides null, at which it does nothing

    def __contains__(self, name: str) -> bool:
        return name in self.honoured or name in self.harmless or name in self.refused

    def refusal(self, file: str, settings: Mapping[str, Any]) -> str | None:
        for name, neutral in self.refused.items():
            if settings.get(name) not in (None, *neutral):
                return f"{file}: {name} = {settings[name]!r:.80} is not supported"
        return None
