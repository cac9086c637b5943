"""glibc keeps freed memory that lies between live blocks, until it is asked to give that back."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def release_freed_memory() -> None:
    if _malloc_trim:
        _malloc_trim(0)
