"""`asyncllm c-flags`: what a compiler needs in order to use the C API."""

import shlex
from typing import Annotated

import typer

from asyncllm.capi.files import INCLUDE, find_library
from asyncllm.cli.report import one_line_errors


def c_flags(
    cflags: Annotated[bool, typer.Option("--cflags", help="Only the flags for compiling.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="Only the flags for linking.")] = False,
    library: Annotated[bool, typer.Option("--library", help="Only the library's path, for an FFI.")] = False,
) -> None:
    """Print the compiler's flags for the C API, as in: cc app.c $(asyncllm c-flags)"""
    with one_line_errors():
        path = find_library()
    compiling, linking = [f"-I{INCLUDE}"], [f"-L{path.parent}", f"-Wl,-rpath,{path.parent}", "-lasyncllm"]
    print(path if library else shlex.join([*compiling * (cflags or not libs), *linking * (libs or not cflags)]))
