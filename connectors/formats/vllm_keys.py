"""The names that vLLM with LMCache gives to chunks.

LMCache hashes each chunk's tokens together with the hash of the chunk before, and keeps 64 bits. vLLM starts that chain
with the hash of a seed string, which is the value of PYTHONHASHSEED if that is set. Two engines arrive at the same
names only if they agree on the algorithm and the seed. On lmcache:// neither matters, as the server hashes the tokens.
"""

import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Self
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import xxhash

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.stores.lmcache_tcp.wire import MAX_KEY_SIZE, format_key
from asyncllm.kvcache.groups.parts import Content

HASHING_SCHEMES = {"lm", "redis", "rediss"}  # With these, the client hashes the tokens.
SHARING_SCHEMES = HASHING_SCHEMES | {"lmcache"}

_UNSEEDED = "vllm-none-hash"  # vLLM's seed string when PYTHONHASHSEED is not set
_MAX_MODEL_SIZE = MAX_KEY_SIZE - len(format_key("", f"{-(2**63):x}", "bfloat16"))


def _cbor(value: object) -> bytes:
    import cbor2

    return cbor2.dumps(value, canonical=True)


_HASHES: dict[str, Callable[[object], int]] = {
    "builtin": hash,
    "sha256": lambda value: int.from_bytes(sha256(pickle.dumps(value, protocol=5)).digest()[:8]),
    "sha256_cbor": lambda value: int.from_bytes(sha256(_cbor(value)).digest()[:8]),
    "xxhash_cbor": lambda value: int.from_bytes(xxhash.xxh3_128_digest(_cbor(value))[:8]),
}


def check_sharing(model: str, algorithm: str, urls: Sequence[str]) -> None:
    """Raise a ValueError if no vLLM could arrive at the same keys."""
    schemes = {urlsplit(url).scheme for url in urls}
    if not schemes & SHARING_SCHEMES:
        raise ValueError("it takes an lm://, lmcache://, redis:// or rediss:// store")
    if not isinstance(algorithm, str) or algorithm not in _HASHES:
        raise ValueError(f"the hash algorithm must be one of {', '.join(_HASHES)}, got {algorithm!r}")
    if "@" in model or not model.isprintable():
        raise ValueError(f"LMCache's keys can't hold the model name {model!r}; give both engines another")
    if "lm" in schemes and (size := len(model.encode())) > _MAX_MODEL_SIZE:
        raise ValueError(f"lm:// has room for a model name of {_MAX_MODEL_SIZE} bytes, not {size}")
    if schemes & HASHING_SCHEMES and not algorithm.startswith("sha256") and not _is_number(_seed()):
        raise ValueError(
            f"with the hash algorithm {algorithm}, vLLM's keys differ in every process until PYTHONHASHSEED is a "
            "number; start both engines with PYTHONHASHSEED=0"
        )


@dataclass(frozen=True, eq=False, repr=False)
class TokenPrefix:
    """A prompt up to the end of one of its chunks, as a linked list of chunks."""

    before: "TokenPrefix | None"
    tokens: bytes  # the last chunk's tokens, as big-endian 32-bit words
    hash: int  # LMCache's hash of the whole prefix, which does not cover the salt
    salt: str | None

    def chunks(self) -> list[bytes]:
        prefix: TokenPrefix | None = self
        chunks = []
        while prefix is not None:
            chunks.append(prefix.tokens)
            prefix = prefix.before
        return chunks[::-1]


class SharedKey(ObjectKey):
    """A key whose bytes are our own digest, so that the engine never relies on LMCache's 64-bit hash.

    A shared store does not use those bytes. It builds LMCache's name for the chunk from `prefix`.
    """

    prefix: TokenPrefix

    def __new__(cls, own: ObjectKey, prefix: TokenPrefix) -> Self:
        key = super().__new__(cls, own, own.kind, own.tokens, own.size, own.label)
        key.prefix = prefix
        return key


def prefix_of(key: bytes) -> TokenPrefix:
    if not isinstance(key, SharedKey):
        raise TypeError("a store that is shared with vLLM takes only the keys of its format")
    return key.prefix


class LmcacheHasher:
    def __init__(self, algorithm: str, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._hash = _HASHES[algorithm]
        self._first = _builtin_hash_of_seed(_seed()) if algorithm == "builtin" else self._hash(_seed())
        # Keys outlive their requests. To save memory, requests that begin alike share one copy of those tokens.
        self._alive: WeakValueDictionary[bytes, TokenPrefix] = WeakValueDictionary()

    def extend(self, before: TokenPrefix | None, own: ObjectKey, tokens: Sequence[int], salt: str | None) -> SharedKey:
        if (prefix := self._alive.get(own)) is None:
            value = self._hash((self._first if before is None else before.hash, tuple(tokens), ()))
            self._alive[own] = prefix = TokenPrefix(before, struct.pack(f">{len(tokens)}I", *tokens), value, salt)
        return SharedKey(own, prefix)


class SharedKeys:
    """The keys of a growing token list. A tail or a part never goes to a shared store, so it keeps our own key."""

    def __init__(self, hasher: LmcacheHasher, own: ObjectKeys, tokens: Sequence[int], salt: str | None) -> None:
        self._hasher, self._own, self._tokens, self._salt = hasher, own, tokens, salt
        self._chunks: list[SharedKey] = []

    def of(self, span: range, part: Content | None = None) -> ObjectKey:
        chunks, size = self._chunks, self._hasher.chunk_size
        if len(span) < size or (part and not part.is_whole):
            return self._own.of(span, part)
        for start in range(len(chunks) * size, span.stop, size):
            own, tokens = self._own.of(range(start, start + size)), self._tokens[start : start + size]
            chunks.append(self._hasher.extend(chunks[-1].prefix if chunks else None, own, tokens, self._salt))
        return chunks[span.start // size]


def _seed() -> str:
    return os.environ.get("PYTHONHASHSEED", _UNSEEDED)


def _is_number(seed: str) -> bool:
    return seed.isascii() and seed.isdigit() and int(seed) < 2**32


@cache
def _builtin_hash_of_seed(seed: str) -> int:
    """The `hash` of the seed string, as a Python that was started with that seed computes it.

    It takes a child process, because a string's hash is fixed when Python starts, and this process may have set the
    variable later. The rest of the chain hashes only tuples of integers, which hash alike under every seed.
    """
    if not _is_number(seed):
        return 0  # `check_sharing` allows this only for lmcache://, whose server does its own hashing.
    command = [sys.executable, "-S", "-c", f"print(hash({seed!r}))"]
    return int(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}))
