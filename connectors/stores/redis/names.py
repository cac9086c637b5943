"""The names of our keys. No other key is ever changed or deleted.

A cluster picks a key's node by the part in braces, so an object, its label and its temporary keys share a node.
"""

import re
import secrets

PATTERN = "asyncllm:*"  # for SCAN
_OURS = re.compile(rb"(asyncllm:[0-9a-f]{32}:\{[0-9a-f]{64}\})(:label|:[0-9a-f]{16})?")


def object_name(identity: bytes, key: bytes) -> str:
    return f"asyncllm:{identity.hex()}:{{{key.hex()}}}"


def label_name(name: str) -> str:
    return f"{name}:label"


def temporary_name(name: str) -> str:
    tagged = name if "{" in name else f"{{{name}}}"
    return f"{tagged}:{secrets.token_hex(8)}"


def object_of(found: bytes) -> str | None:
    """The name of the object that a key is, labels or will become. None if the key is not ours."""
    return match[1].decode() if (match := _OURS.fullmatch(found)) else None
