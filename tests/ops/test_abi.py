"""How ops are encoded for the native library, and how a library that is out of date is refused."""

import shutil
import struct
from pathlib import Path

import pytest
import torch

from asyncllm.ops.cpu import library
from asyncllm.ops.cpu.abi import OP_BYTES, OP_STRUCTS, SOURCES, encode_op
from asyncllm.ops.cpu.library import find_library
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.select import select_ops

LOGITS = torch.zeros(4)
SOFT_CAP = {"cap": 2, "vocab": 4, "logits": LOGITS}


def test_fields_are_laid_out_in_the_headers_order_and_types():
    header = (list(OP_STRUCTS).index("soft_cap"), 1, 1, 3)
    expected = struct.pack("6qd", *header, LOGITS.data_ptr(), 4, 2.0).ljust(OP_BYTES, b"\0")
    assert encode_op("soft_cap", torch.bfloat16, "logit", SOFT_CAP, row_factor=3).encoded == expected


@pytest.mark.parametrize(
    ("row_count", "fields", "message"),
    [
        ("all", {"logits": LOGITS, "vocab": 4}, r"SoftCap is missing the fields \['cap'\]"),
        ("all", SOFT_CAP | {"width": 4}, r"has no fields \['width'\]"),
        ("all", SOFT_CAP | {"vocab": 4.0}, "vocab is declared as int64_t"),
        ("all", SOFT_CAP | {"logits": 1234}, "logits is declared as float"),
        ("all", SOFT_CAP | {"logits": LOGITS.int()}, "can't hold torch.int32"),
        ("some", SOFT_CAP, "row_count is declared as RowCount, and can't hold 'some'"),
    ],
)
def test_a_wrong_field_is_an_error(row_count, fields, message):
    with pytest.raises(TypeError, match=message):
        encode_op("soft_cap", torch.float32, row_count, fields)


def test_the_fields_of_a_nested_struct_are_checked_too():
    with pytest.raises(TypeError, match=r"Matrix is missing the fields \['encoding', 'format', "):
        encode_op("pack", torch.float32, "all", {"source": LOGITS, "first_row": 0, "matrix": {"panels": LOGITS}})


def append_a_line(file):
    file.write_text(file.read_text() + "\n")


@pytest.mark.parametrize("name", ["abi.h", "rowwise.h", "thread_pool.cpp", "build.cmake"])
def test_a_library_built_before_any_source_or_flag_changed_is_refused(tmp_path, name):
    sources, folders = shutil.copytree(SOURCES, tmp_path / "src"), [Path(library._load()._name).parent]
    assert find_library(folders, sources)
    append_a_line(sources / name)
    with pytest.raises(UnsupportedError, match=r"libasyncllm_cpu.so was not built from.*`make install`"):
        find_library(folders, sources)
    assert find_library([tmp_path], sources) is None


def test_a_stale_library_is_no_reason_to_run_on_the_reference(monkeypatch):
    monkeypatch.setattr(library, "source_digest", lambda sources: "another")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    with pytest.raises(UnsupportedError, match="make install"):
        select_ops("auto", torch.device("cpu"), torch.bfloat16)
