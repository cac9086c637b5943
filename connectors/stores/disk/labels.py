"""A folder's labels: one small file beside each object.

A label is written before its object appears, and removed after its object has gone. So a process that dies can leave a
label with no object, which is cleared away later, but never an object with no label, which an erasure would miss.
"""

import os
from contextlib import suppress
from pathlib import Path

from asyncllm.connectors.label_record import MAX_BYTES, LabelRecord
from asyncllm.connectors.stores.disk.names import EXPIRING, PARTIAL_LABEL, label_name
from asyncllm.connectors.stores.disk.sharing import Sharing


class FolderLabels:
    """Each method takes the name of the object."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def may_expire(self) -> bool:
        """False if no object here has a ttl, which spares lookups the reading of labels."""
        return os.path.lexists(self._path / EXPIRING)

    def read(self, name: str) -> LabelRecord | None:
        try:
            return self._read(name)
        except OSError:
            return None

    def write(self, name: str, record: LabelRecord, sharing: Sharing) -> None:
        """Call it with the ledger locked. A record with no label keeps the label that the object had."""
        if record.label is None and record.expires is None and not self.has(name):
            return
        self._note_expiry(record, sharing)
        path = self._path / label_name(name)
        try:
            _create(path, record, sharing)
        except FileExistsError:
            if record.label is None and (old := self.read(name)):
                record = record._replace(label=old.label)
            (partial := self._path / PARTIAL_LABEL).unlink(missing_ok=True)
            _create(partial, record, sharing)
            partial.replace(path)

    def add_missing_label(self, name: str, record: LabelRecord, ttl: int | None) -> bool:
        """Label an object whose record is absent, damaged or names no owner. Returns whether it did.

        It takes no lock: a writer that it races with is giving the same object the same owner.
        """
        with suppress(OSError):  # A read-only folder still serves, and a record that we can't open may be sound.
            with suppress(FileNotFoundError):
                if (old := self._read(name)) is None:
                    record = record._replace(expires=record.written + ttl if ttl else None)
                elif old.label is None:
                    record = old._replace(label=record.label)
                else:
                    return False
                self.remove(name)
            self._note_expiry(record, sharing := Sharing.of(self._path))
            _create(self._path / label_name(name), record, sharing)
            return True
        return False

    def has(self, name: str) -> bool:
        return os.path.lexists(self._path / label_name(name))

    def remove(self, name: str) -> None:
        if (path := self._path / label_name(name)).is_file() and not path.is_symlink():
            path.unlink(missing_ok=True)

    def _read(self, name: str) -> LabelRecord | None:
        # A link or a pipe in a label's place is not ours, and opening a pipe could block for ever.
        descriptor = os.open(self._path / label_name(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return LabelRecord.parse(os.read(descriptor, MAX_BYTES))
        finally:
            os.close(descriptor)

    def _note_expiry(self, record: LabelRecord, sharing: Sharing) -> None:
        if record.expires is not None and not self.may_expire():
            with suppress(FileExistsError):
                os.close(sharing.create(self._path / EXPIRING))


def _create(path: Path, record: LabelRecord, sharing: Sharing) -> None:
    descriptor = sharing.create(path)
    try:
        with open(descriptor, "wb") as file:
            file.write(record.pack())
    except OSError:
        path.unlink(missing_ok=True)
        raise
