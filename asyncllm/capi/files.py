"""Where the C API's header and library are."""

import sys
from pathlib import Path

from asyncllm.types.errors import StartupError

INCLUDE = Path(__file__).parent / "include"
LIBRARY_NAME = "libasyncllm.so"


def find_library() -> Path:
    # When this file runs from a checkout, the library lies with the installed package.
    for folder in (INCLUDE.parent, *(Path(entry, "asyncllm/capi") for entry in sys.path)):
        if (folder / LIBRARY_NAME).is_file():
            return (folder / LIBRARY_NAME).absolute()
    raise StartupError("the C library is not built. On Linux, install GCC or Clang, then reinstall asyncllm")
