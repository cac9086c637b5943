"""The `ObjectFormat` for a store that need not be trusted. Names are keyed, and values are sealed with AES-256-GCM.

A value is the encrypted payload, a nonce of 8 random bytes, and the 16-byte tag. That is exactly as long as a value
with a checksum, which stores from other packages rely on. The short nonce is safe because each object has a cipher key
of its own, derived from its name. For the same reason, a value that is moved to another name fails its tag.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from asyncllm.connectors import chunk
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.objects import ObjectKey
from asyncllm.connectors.secret import Secret
from asyncllm.connectors.store import ChunkSpec

_NONCE_SIZE = 8
_SLICE_BYTES = 1 << 18  # small enough to stay in the CPU's cache
_AES_BLOCK = 16  # the library wants this much spare room behind its output


class EncryptedFormat(SealedFormat):
    _secret: Secret

    def __init__(self, spec: ChunkSpec, model_name: str, secret: Secret, draft: ChunkSpec | None = None) -> None:
        super().__init__(spec._replace(model=secret.derive("model", spec.model.encode()).hex()), model_name, draft)
        self._secret = secret

    def seal(self, key: ObjectKey, buffer: memoryview) -> None:
        nonce = os.urandom(_NONCE_SIZE)
        encryptor = Cipher(self._cipher(key), modes.GCM(nonce)).encryptor()
        _apply_in_place(encryptor, buffer)
        buffer[-chunk.TRAILER_SIZE :] = nonce + encryptor.tag

    def unseal(self, key: ObjectKey, buffer: memoryview) -> bool:
        trailer = bytes(buffer[-chunk.TRAILER_SIZE :])
        nonce, tag = trailer[:_NONCE_SIZE], trailer[_NONCE_SIZE:]
        try:
            _apply_in_place(Cipher(self._cipher(key), modes.GCM(nonce, tag)).decryptor(), buffer)
        except InvalidTag:
            return False
        return True

    def _name(self, digest: bytes) -> bytes:
        return self._secret.derive("name", digest)

    def _cipher(self, key: ObjectKey) -> algorithms.AES256:
        identity = chunk.identity(self._spec_of(key))
        return algorithms.AES256(self._secret.derive("cipher", identity + key))


def _apply_in_place(context: CipherContext, buffer: memoryview) -> None:
    """The library can't write over its input, so each slice goes to a scratch buffer and is copied back."""
    payload, scratch = buffer[: -chunk.TRAILER_SIZE], memoryview(bytearray(_SLICE_BYTES + _AES_BLOCK))
    for start in range(0, len(payload), _SLICE_BYTES):
        part = payload[start : start + _SLICE_BYTES]
        part[:] = scratch[: context.update_into(part, scratch)]
    context.finalize()
