"""Listing a store's objects, of every model, and choosing which of them to delete. Folders and Redis can do that."""

from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from asyncllm.connectors.label_record import MODEL_CHARACTERS, LabelRecord
from asyncllm.connectors.objects import Label


class Entry(NamedTuple):
    size: int
    record: LabelRecord | None
    last_used: float | None = None  # known at least for an object with no record, if the store can tell
    is_partial: bool = False  # It is being written, or its writer has died.
    may_have_lost_label: bool = False

    @property
    def label(self) -> Label | None:
        return self.record.label if self.record else None

    @property
    def written(self) -> float | None:
        """With no record, the last use stands in for the write, which can only have been earlier."""
        return self.record.written if self.record else self.last_used


@dataclass(frozen=True)
class Selection:
    """The objects that meet all of these conditions. With none, that is every object."""

    tenants: Collection[str] | None = None
    models: Collection[str] | None = None
    written_before: float | None = None

    def matches(self, entry: Entry) -> bool:
        """An object that may have lost its label could be anyone's. Deleting it costs only a recompute, so it goes."""
        if self.written_before is not None and (entry.written is None or entry.written >= self.written_before):
            return False
        if (label := entry.label) is None:
            return entry.may_have_lost_label or (self.tenants is None and self.models is None)
        return (self.tenants is None or label.tenant in self.tenants) and (
            self.models is None or any(label.model == model[:MODEL_CHARACTERS] for model in self.models)
        )


class Catalog(Protocol):
    """Like a store, it is constructed without I/O, and fails with a StoreError. It never creates a store."""

    def entries(self) -> AsyncIterator[Entry]:
        """Every object, without counting as a use of it."""

    def delete(self, is_doomed: Callable[[Entry], bool]) -> AsyncIterator[Entry]:
        """Delete the objects that are doomed, with their labels. Each is yielded once it is gone."""

    async def aclose(self) -> None: ...


async def erase_tenants(catalog: Catalog, tenants: Collection[str]) -> int:
    """Returns how many objects with no label it has left, which might be these tenants' too."""
    selection, left = Selection(tenants), 0

    def is_doomed(entry: Entry) -> bool:
        nonlocal left
        matches = selection.matches(entry)
        left += not matches and entry.label is None
        return matches

    async for _ in catalog.delete(is_doomed):
        pass
    return left
