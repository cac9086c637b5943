"""What a fuzzer is made of."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

TARGETS = {
    "lm": "replies:LM",
    "lmcache": "replies:LMCACHE",
    "chunks": "chunks:CHUNKS",
    "answers": "answers:ANSWERS",
    "bodies": "bodies:BODIES",
    "schemes": "schemes:SCHEMES",
    "gguf": "gguf_files:GGUF",
    "vocabularies": "vocabularies:VOCABULARIES",
}


class Target(NamedTuple):
    check: Callable[[bytes], object]  # raises if a property fails
    seeds: Callable[[], Iterable[bytes]]  # valid inputs
    plant: Callable[[], AbstractContextManager]  # a fault that no seed shows, and that the fuzzer must find
    words: Iterable[bytes] = ()  # worth inserting
