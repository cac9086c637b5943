import shutil
import subprocess
import sys

import pytest

from tests.isolation import ROOT

SOURCE = '#include "value.h"\nint value() { int unused; return VALUE; }\n'


@pytest.fixture
def compile_in(tmp_path):
    """Gives the object, or None if the compile failed, and how many objects are kept."""
    (tmp_path / "scripts").mkdir()
    launcher = shutil.copy(ROOT / "scripts/compile_once.py", tmp_path / "scripts")

    def compile_in(name, value, *flags):
        (folder := tmp_path / name).mkdir()
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        (folder / "a.cpp").write_text(SOURCE)
        files = ["-MD", "-MT", folder / "a.o", "-MF", folder / "a.d", "-o", folder / "a.o", "-c", folder / "a.cpp"]
        done = subprocess.run([sys.executable, launcher, "c++", f"-I{folder}", *flags, *files], capture_output=True)
        assert str(folder / "value.h") in (folder / "a.d").read_text()
        built = None if done.returncode else (folder / "a.o").read_bytes()
        return built, len(list(tmp_path.glob("build/objects/*")))

    return compile_in


def test_only_an_equal_compile_gets_the_kept_object(compile_in, tmp_path):
    compile_in("first", 1)
    (kept,) = tmp_path.glob("build/objects/*")
    kept.write_bytes(b"kept")
    assert compile_in("elsewhere", 1, "-Werror") == (b"kept", 1)
    others = [compile_in("header", 2), compile_in("flag", 1, "-O2")]
    assert [(built[:4], count) for built, count in others] == [(b"\x7fELF", 2), (b"\x7fELF", 3)]


def test_an_object_that_came_with_a_warning_does_not_pass_for_a_clean_one(compile_in):
    assert compile_in("lax", 1, "-Wall")[0]
    assert compile_in("strict", 1, "-Wall", "-Werror") == (None, 0)
