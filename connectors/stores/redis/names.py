"""The names of our keys. No other key is ever changed or deleted.

A cluster picks a key's node by the part in braces, so an object, its label and its temporary keys share a node.
"""

import re
import secrets

PATTERN = "*asyncllm*"  # for SCAN
_OURS = re.compile(rb"(asyncllm:[0-9a-f]{32}:\{[0-9a-f]{64}\})(:label|:[0-9a-f]{16})?")
# A salted chunk that was written while sharing with vLLM is two keys in LMCache's form, under a model name of our own.
_SHARED = rb"asyncllm-[0-9a-f]{32}@1@0@[0-9a-f]{64}@[a-z0-9]+"
_SHARED_KEY = re.compile(rb"(%s)(?:kv_bytes|metadata)|\{(%s)kv_bytes\}:[0-9a-f]{16}" % (_SHARED, _SHARED))


def object_name(identity: bytes, key: bytes) -> str:
    return f"asyncllm:{identity.hex()}:{{{key.hex()}}}"


def label_name(name: str) -> str:
    return f"{name}:label"


def metadata_name(name: str) -> str | None:
    """The key that marks a shared chunk as present. None for any other object."""
    return name.removesuffix("kv_bytes") + "metadata" if name.endswith("kv_bytes") else None


def temporary_name(name: str) -> str:
    tagged = name if "{" in name else f"{{{name}}}"
    return f"{tagged}:{secrets.token_hex(8)}"


def object_of(found: bytes) -> str | None:
    """The name of the object that a key is, describes or will become. None if the key is not ours."""
    if match := _SHARED_KEY.fullmatch(found):
        return f"{(match[1] or match[2]).decode()}kv_bytes"
    return match[1].decode() if (match := _OURS.fullmatch(found)) else None
