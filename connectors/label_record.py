"""What a folder or Redis keeps beside an object: its label, and what `asyncllm cache ls` needs to know about it.

A record is one line of JSON. Anyone who can write to the store can write one, so each field is checked when it is read.
"""

import json
import re
from typing import NamedTuple, Self

from asyncllm.connectors.objects import Kind, Label, ObjectKey

MAX_BYTES = 4096
MODEL_CHARACTERS = 256  # A longer name is cut, so that its record fits in MAX_BYTES even if all of it is escaped.
MARK_BYTES = 5
MOST_MARKS = 48  # more might not fit, so an object with more blocks lists none

_TENANT = re.compile(r"[\w-]{0,64}", re.ASCII)
_LARGEST_NUMBER = 2**48


class LabelRecord(NamedTuple):
    label: Label | None
    kind: Kind
    tokens: int
    size: int
    written: float  # in seconds since the epoch
    expires: float | None = None  # only in a folder, since Redis keeps its own
    block_marks: tuple[int, ...] = ()

    @classmethod
    def of(cls, key: ObjectKey, size: int, written: float, ttl: float | None = None) -> Self:
        marks = tuple(key.block_marks) if len(key.block_marks) <= MOST_MARKS else ()
        return cls(key.label, key.kind, key.tokens, size, written, written + ttl if ttl else None, marks)

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """None if the record is damaged."""
        try:
            fields = json.loads(data)
            label = None if fields["tenant"] is None else _label(fields["model"], fields["tenant"])
            tokens, size, written = (_number(fields[name]) for name in ("tokens", "size", "written"))
            expires = None if fields["expires"] is None else _number(fields["expires"])
            marks = tuple(int(_number(mark)) for mark in fields.get("block_marks", ()))
            return cls(label, Kind(fields["kind"]), int(tokens), int(size), written, expires, marks)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None

    def pack(self) -> bytes:
        fields = self._asdict()
        label = fields.pop("label")
        owner = {"model": label and label.model[:MODEL_CHARACTERS], "tenant": label and label.tenant}
        return json.dumps(owner | fields).encode()

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and self.expires <= now


def _label(model: object, tenant: str) -> Label:
    if not isinstance(model, str) or not _TENANT.fullmatch(tenant):
        raise ValueError("not a label")
    return Label(model[:MODEL_CHARACTERS], tenant)


def _number(value: float) -> float:
    if not 0 <= value < _LARGEST_NUMBER:  # This also refuses NaN.
        raise ValueError("out of range")
    return value
