"""The names of our files in a folder. No other file there is ever counted, changed or deleted.

A tail is named like a chunk, so that an engine which knows only chunks still counts and evicts it.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

LEDGER = "asyncllm.usage"
CAP = "asyncllm.max_size"
EXPIRING = "asyncllm.expiring"  # an empty file, which says that some objects here were written with a ttl
PARTIAL = "asyncllm.partial"
PARTIAL_LABEL = "asyncllm.partial-label"

_OBJECT_OR_LABEL = re.compile(r"(asyncllm-[0-9a-f]{32}-[0-9a-f]{64})\.(chunk|label)")


def chunk_name(identity: bytes, key: bytes) -> str:
    return f"asyncllm-{identity.hex()}-{key.hex()}.chunk"


def label_name(name: str) -> str:
    return name.removesuffix(".chunk") + ".label"


class Listing(NamedTuple):
    """Both sets hold the names of objects."""

    objects: set[str]
    labelled: set[str]

    @property
    def orphans(self) -> set[str]:
        """Those that are gone, and whose label is still there."""
        return self.labelled - self.objects


def list_folder(path: Path) -> Listing:
    listing = Listing(set(), set())
    with os.scandir(path) as entries:
        for entry in entries:
            if (match := _OBJECT_OR_LABEL.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                (listing.objects if match[2] == "chunk" else listing.labelled).add(f"{match[1]}.chunk")
    return listing
