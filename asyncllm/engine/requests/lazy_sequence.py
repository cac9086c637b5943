"""A sequence whose items are made when they are read.

A long prompt's logprobs are a hundred thousand objects or more. To make them, to collect garbage among them and to
free them would each hold the GIL for tens of milliseconds.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


class LazySequence(Sequence[_Item]):
    def __init__(self, make: Callable[[Any], _Item], sources: Sequence[object]) -> None:
        self._make = make
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[_Item]:
        return map(self._make, self._sources)

    def __getitem__(self, index: int | slice) -> Any:
        found: Any = self._sources[index]
        return LazySequence(self._make, found) if isinstance(index, slice) else self._make(found)
