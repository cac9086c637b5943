"""The header's parser, on files of the `gguf` package and on damaged ones."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from asyncllm import StartupError
from asyncllm.checkpoints.gguf import header
from asyncllm.checkpoints.gguf.file import open_gguf, read_bytes, read_floats
from asyncllm.checkpoints.gguf.header import parse_header, read_header
from tests.gguf_files import Type, write_gguf, write_tiny_gguf

Value = gguf.GGUFValueType
SCALARS = {"UINT8": 200, "INT8": -3, "UINT16": 60000, "INT16": -300, "UINT32": 2**32 - 1, "INT32": -(2**31)}
SCALARS |= {"UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.5, "FLOAT64": 0.1, "BOOL": True, "STRING": "é\0"}
TENSORS = {"first": np.arange(6, dtype=np.float32).reshape(2, 3), "other": (np.ones((1, 34), np.uint8), Type.Q8_0)}


@pytest.fixture
def small(tmp_path):
    return write_gguf(tmp_path / "small.gguf", {"key.a": ["x", "yz"], "key.b": [1, 2], "key.c": "text"}, TENSORS)


def refusal(path):
    """The one line that the file is refused with. Finding it must take next to no memory."""
    tracemalloc.start()
    try:
        with pytest.raises(StartupError) as raised:
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("version", [2, 3])
def test_every_type_of_value_and_another_alignment(tmp_path, monkeypatch, version):
    monkeypatch.setattr("gguf.gguf_writer.GGUF_VERSION", version)
    writer = gguf.GGUFWriter(tmp_path / "all.gguf", "llama")
    writer.add_custom_alignment(4096)
    for name, value in SCALARS.items():
        writer.add_key_value(name, value, Value[name])
        writer.add_key_value(f"{name}s", [value] * 2, Value.ARRAY, Value[name])
    writer.add_tensor("first", TENSORS["first"])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    metadata, tensors = read_header(tmp_path / "all.gguf")
    assert metadata.items() >= SCALARS.items()
    assert all(metadata[f"{name}s"] == [value] * 2 for name, value in SCALARS.items())
    assert read_floats(tensors["first"], 1, 2).tolist() == [[3, 4, 5]]


def test_a_file_that_is_cut_off_anywhere(small):
    content, last = small.read_bytes(), read_header(small).tensors["other"]
    for length in range(4, last.offset + last.nbytes):
        with pytest.raises(StartupError, match="is cut off"):
            parse_header(content[:length], small)


def test_a_file_that_shrinks_while_it_loads(small):
    tensor = read_header(small).tensors["other"]
    small.write_bytes(small.read_bytes()[: tensor.offset + 5])
    with pytest.raises(StartupError, match="cut off while"):
        read_bytes(tensor, 0, 1)


@pytest.mark.parametrize(
    ("after", "skip", "patch", "cause"),
    [
        (b"", 0, b"version https://git-lfs", "not a GGUF file: it starts with b'version https"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1: only"),
        (b"GGUF", 0, struct.pack("<I", 4), "version 4: only"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), f"claims {2**60} tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), f"{2**60} keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**26), f"a name of {2**26} bytes"),
        (b"key.", 0, b"b", "'key.b' twice"),
        (b"key.", 0, b"\n", r"the name 'key.\n'"),
        (b"key.a", 0, struct.pack("<I", 13), "key.a has a value of type 13"),
        (b"key.a", 4, struct.pack("<I", 9), "key.a has a value of type 9"),
        (b"key.a", 8, struct.pack("<Q", 2**62), f"key.a claims {2**62} values"),
        (b"key.a", 16, struct.pack("<Q", 2**64 - 1), "claims more than 128 MiB"),
        (b"key.a", -1, b"\xff", "a name that is not UTF-8"),
        (b"key.b", 8, struct.pack("<Q", 2**24), f"key.b claims {2**24} values"),
        (b"key.c", 4, struct.pack("<Q", 2**27), "claims more than 128 MiB"),
        (b"first", 0, struct.pack("<I", 2**24), f"claims {2**24} dimensions"),
        (b"other", 4, struct.pack("<Q", 33), "rows of 33 weights, which Q8_0 can't hold"),
        (b"other", 12, struct.pack("<Q", 2**63), "is cut off"),
        (b"other", 20, struct.pack("<I", 31), "tensor other has type 31, which is not supported"),
        (b"other", 24, struct.pack("<Q", 0), "overlaps another"),
        (b"other", 24, struct.pack("<Q", 33), "not aligned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_false_claim_in_a_large_file(small, after, skip, patch, cause):
    """The file has a hole at its end, so that its size alone does not rule the claim out."""
    with small.open("r+b") as file:
        file.seek(file.read().index(after) + len(after) + skip)
        file.write(patch)
        file.truncate(2 * header.MAX_HEADER_BYTES)
    assert cause in refusal(small)


def test_files_that_are_not_ours_to_read(tmp_path):
    assert "big-endian" in refusal(write_gguf(tmp_path / "big.gguf", {}, {}, endianess=gguf.GGUFEndian.BIG))
    assert "power of two" in refusal(write_gguf(tmp_path / "odd.gguf", {"general.alignment": 0}, {}))
    assert "No such file" in refusal(tmp_path / "none.gguf")
    (tmp_path / "empty.gguf").touch()
    assert "not a GGUF file" in refusal(tmp_path / "empty.gguf")


def test_splits(tmp_path):
    whole = open_gguf(write_tiny_gguf(tmp_path / "whole.gguf"))
    write_tiny_gguf(tmp_path / "part.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("part-*"))
    joined = open_gguf(third)
    assert (joined.path, joined.tensors.keys()) == (first, whole.tensors.keys())
    assert joined.metadata.items() > whole.metadata.items()

    assert "must keep their names" in refusal(second.rename(tmp_path / "renamed.gguf"))
    assert f"split {second.name} is missing" in refusal(first)
    second.write_bytes(third.read_bytes())
    assert "don't belong together" in refusal(first)
