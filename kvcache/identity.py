"""The digests that name KV. Each covers a whole prefix of tokens, and is the same in every process."""

import struct
from collections.abc import Sequence
from hashlib import sha256


def scoped_salt(cache_salt: str | None, adapter_digest: bytes | None) -> str | None:
    """Combine the caller's salt with the adapter's digest, so that KV is shared only under the same weights.

    An adapter's salt starts with one NUL. A caller's salt that starts with a NUL gets a second, so it can't forge that.
    """
    if adapter_digest is not None:
        return f"\0{adapter_digest.hex()}{cache_salt or ''}"
    return f"\0{cache_salt}" if cache_salt and cache_salt.startswith("\0") else cache_salt


def root_digest(cache_salt: str | None) -> bytes:
    """The start of a digest chain. It covers all that sets one request's KV apart from another's, except the tokens."""
    return sha256(b"unsalted" if cache_salt is None else b"salt:" + cache_salt.encode()).digest()


def part_digest(digest: bytes, layers: Sequence[int]) -> bytes:
    """Names some layers' share of the object that has this digest. Like a tail's "t", the "p" sets it apart."""
    return sha256(struct.pack(f"<c32s{len(layers)}I", b"p", digest, *layers)).digest()


def draft_digest(digest: bytes, draft_model: str) -> bytes:
    """Names a draft model's KV for the tokens of this digest. `draft_model` is the digest of its weights."""
    return sha256(b"d" + digest + draft_model.encode()).digest()


def piece_digest(digest: bytes, index: int, tokens: int) -> bytes:
    """Names a piece of the snapshot behind the prefix that has this digest. `tokens` stands for the piece's size."""
    return sha256(struct.pack("<c32s2I", b"s", digest, index, tokens)).digest()


class DigestChain:
    """The digests of a growing list of tokens, one for each full `span` of them.

    Each is the hash of the previous digest and of its span's tokens, and is computed when it is first asked for.
    """

    __slots__ = ("_digests", "_pack", "_span", "_tokens")

    def __init__(self, root: bytes, tokens: Sequence[int], span: int) -> None:
        self._digests = [root]
        self._tokens = tokens
        self._span = span
        self._pack = struct.Struct(f"<32s{span}I").pack

    def __getitem__(self, index: int) -> bytes:
        """The digest of every token up to the end of span `index`."""
        digests = self._digests
        while len(digests) <= index + 1:
            end = len(digests) * self._span
            if end > len(self._tokens):
                raise IndexError(f"span {index} is not full yet")
            digests.append(sha256(self._pack(digests[-1], *self._tokens[end - self._span : end])).digest())
        return digests[index + 1]

    def prefix(self, length: int) -> bytes:
        """The digest of that many tokens, which need not end a span."""
        spans, rest = divmod(length, self._span)
        return self.tail(range(length - rest, length)) if rest else self[spans - 1]

    def tail(self, span: range) -> bytes:
        """The digest of a part of one span. It covers every token up to the part's end, and where the part starts."""
        index, offset = divmod(span.start, self._span)
        tokens = self._tokens[index * self._span : span.stop]
        if len(tokens) != offset + len(span):
            raise IndexError(f"there are fewer than {span.stop} tokens")
        before = self[index - 1] if index else self._digests[0]
        # The "t" gives it an odd length, so no whole span's digest is ever made from the same bytes.
        return sha256(struct.pack(f"<c32s{len(tokens) + 1}I", b"t", before, offset, *tokens)).digest()
