"""A chunk folder whose files hold any bytes.

Only the very chunk that was sealed for a key passes. A write then repairs the chunk, its label and the ledger.
"""

import operator
import tempfile
import threading
from pathlib import Path
from unittest.mock import patch

from asyncllm.connectors import chunk
from asyncllm.connectors.label_record import LabelRecord
from asyncllm.connectors.objects import Kind, Label, ObjectKey
from asyncllm.connectors.store import ChunkSpec
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.names import LEDGER, PARTIAL, chunk_name, label_name
from asyncllm.connectors.stores.disk.reader import FolderReader
from asyncllm.connectors.stores.disk.writer import FolderWriter
from tests.fuzz.target import Target

SPEC = ChunkSpec("model", "bfloat16", (2, 1, 4, 2))
KEY = bytes(range(32))
SIZE = chunk.stored_size(SPEC)
CAP = 2 * SIZE
APART = b"<apart>"  # the input is edits to the chunk's file, then the ledger, then perhaps a partial file and a label
LABELLED = ObjectKey(KEY, Kind.CHUNK, 4, SIZE, Label("model", "0123"))
RECORD = LabelRecord.of(LABELLED, SIZE, written=1.5)


def sealed(key):
    value = bytearray(range(SIZE))
    chunk.seal(SPEC, key, memoryview(value))
    return bytes(value)


def edited(value, edits):
    """Two bytes an edit. No branch tells a sound chunk from another, so a fuzzer of whole files drifts far from one."""
    value = bytearray(value)
    for place, byte in zip(edits[::2], edits[1::2], strict=False):
        kind, at = divmod(place, 64)
        value[at : [at + 1, at + 1, at, None][kind]] = [] if kind == 3 else [byte]  # change, insert or cut off
    return value


def check(data):
    value, name = sealed(KEY), chunk_name(chunk.identity(SPEC), KEY)
    files = dict(zip([name, LEDGER, PARTIAL, label_name(name)], data.split(APART), strict=False))
    files[name] = edited(value, files[name])
    assert not chunk.verify(SPEC, KEY + data + b"x", memoryview(value))
    assert chunk.verify(SPEC, KEY, memoryview(files[name])) == (files[name] == value)

    with tempfile.TemporaryDirectory() as path:
        veteran, newcomer = (FolderWriter(Path(path), CAP, lock_timeout=1) for _ in range(2))
        reader, labels = FolderReader(Path(path), chunk.identity(SPEC), None), FolderLabels(Path(path))
        veteran.write(chunk_name(chunk.identity(SPEC), bytes(32)), memoryview(value), RECORD, threading.Event())
        for file, content in files.items():
            Path(path, file).write_bytes(content)
        into = memoryview(bytearray(SIZE))
        labels.read(name)
        assert (reader.read(LABELLED, into, operator.call) and chunk.verify(SPEC, KEY, into)) == (files[name] == value)

        for folder in (veteran, newcomer):  # the first believes a well-formed ledger
            folder.write(name, memoryview(value), RECORD, threading.Event())
            assert reader.read(LABELLED, into, operator.call)
            assert labels.read(name) == RECORD
            assert into == value
        assert not Path(path, PARTIAL).exists()
        total = sum(file.stat().st_size for file in Path(path).glob("*.chunk"))
        assert int(Path(path, LEDGER).read_bytes()[:20]) == total <= CAP


def seeds():
    return [b"", APART + b"%020d" % CAP, APART + b"%020d" % CAP + APART + sealed(KEY)[:9], APART * 3 + RECORD.pack()]


def ignore_the_payload():
    verify, payload = chunk.verify, sealed(KEY)[: -chunk.TRAILER_SIZE]
    return patch.object(chunk, "verify", lambda spec, key, value: verify(spec, key, payload + value[len(payload) :]))


CHUNKS = Target(check, seeds, ignore_the_payload, [APART, b"0" * 20, b"9" * 20])
