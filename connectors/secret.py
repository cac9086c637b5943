"""The secret in `ASYNCLLM_KV_SECRET`, from which we derive the names, labels and cipher keys of stored objects."""

import hashlib
import hmac
import os
from typing import Self

VARIABLE = "ASYNCLLM_KV_SECRET"
TENANT_DIGITS = 16


class Secret:
    def __init__(self, text: str) -> None:
        # Whoever reads a store can test guesses at the secret against it, so each guess is made slow.
        self._key = hashlib.scrypt(os.fsencode(text), salt=b"asyncllm kv secret", n=2**14, r=8, p=1, dklen=32)

    @classmethod
    def from_environment(cls) -> Self | None:
        return None if (text := read_variable()) is None else cls(text)

    def derive(self, purpose: str, data: bytes) -> bytes:
        """32 bytes that nobody without the secret can compute, or trace back to `data`."""
        return hmac.digest(self._key, purpose.encode() + b"\0" + data, "sha256")


def read_variable() -> str | None:
    """The secret's text, without the space around it: a secret that was read from a file often ends in a newline."""
    if (text := os.environ.get(VARIABLE)) is None:
        return None
    if not text.strip():  # as after `export ASYNCLLM_KV_SECRET=$MISSPELT`, which must not turn encryption off
        raise ValueError(f"{VARIABLE} is empty: give it a value, such as that of `openssl rand -hex 32`, or unset it")
    return text.strip()


def tenant_of(cache_salt: str | None, secret: Secret | None) -> str:
    """What stands for a cache salt in a label. It is the same under every model and adapter."""
    if cache_salt is None:
        return ""
    salt = cache_salt.encode()
    digest = secret.derive("tenant", salt) if secret else hashlib.sha256(b"tenant:" + salt).digest()
    return digest.hex()[:TENANT_DIGITS]


def tenants_of(cache_salt: str, secret: Secret | None) -> set[str]:
    """The tenants to erase for a salt. Its objects may have been written before the secret was set."""
    return {tenant_of(cache_salt, secret), tenant_of(cache_salt, None)}
