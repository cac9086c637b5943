"""The default `ObjectFormat`. Keys are a chain of SHA-256 digests, and a trailer holds each object's checksum."""

from collections.abc import Callable, Collection, Sequence
from hashlib import sha256

from asyncllm.connectors import chunk
from asyncllm.connectors.label_record import MARK_BYTES
from asyncllm.connectors.objects import Kind, Label, ObjectKey, ObjectKeys, StoreSource
from asyncllm.connectors.registry import parse_url
from asyncllm.connectors.secret import Secret, tenant_of, tenants_of
from asyncllm.connectors.store import ChunkSpec
from asyncllm.kvcache.groups.parts import Content, Part, Piece
from asyncllm.kvcache.identity import DigestChain, draft_digest, part_digest, piece_digest, root_digest, scoped_salt


class SealedKeys:
    def __init__(
        self, spec: ChunkSpec, draft_model: str, digests: DigestChain, label: Label, name: Callable[[bytes], bytes]
    ) -> None:
        """`name` turns a digest into the key that a store sees."""
        self._draft_model = draft_model
        self._spec, self._digests, self._label, self._name = spec, digests, label, name
        self._made: dict[tuple[range, Content | None], ObjectKey] = {}

    def of(self, span: range, part: Content | None = None) -> ObjectKey:
        name = span, None if part is None or (part.is_whole and not part.is_draft) else part
        if name not in self._made:
            self._made[name] = self._make(*name)
        return self._made[name]

    def _make(self, span: range, part: Content | None) -> ObjectKey:
        if isinstance(part, Piece):
            kind, tokens = Kind.SNAPSHOT, part.tokens
            digest = piece_digest(self._digests.prefix(span.stop), part.index, tokens)
        elif (tokens := len(span)) == self._spec.shape[2]:
            kind, digest = Kind.CHUNK, self._digests[span.start // tokens]
        else:
            kind, digest = Kind.TAIL, self._digests.tail(span)
        if isinstance(part, Part):
            kind, digest = kind if 0 in part.groups else Kind.WINDOW, part_digest(digest, part.layers)
            if part.is_draft:
                kind, digest = Kind.DRAFT, draft_digest(digest, self._draft_model)
        size = chunk.stored_size(_object_spec(self._spec, tokens, part))
        return ObjectKey(self._name(digest), kind, tokens, size, self._label, part)


def _object_spec(spec: ChunkSpec, tokens: int, part: Content | None) -> ChunkSpec:
    return spec._replace(shape=part.chunk_shape(tokens)) if isinstance(part, Part) else chunk.with_tokens(spec, tokens)


class SealedFormat:
    _secret: Secret | None = None

    def __init__(self, spec: ChunkSpec, model_name: str = "", draft: ChunkSpec | None = None) -> None:
        """`model_name` goes into the labels, and into no key. `draft` describes a draft model's whole chunks."""
        self.chunk_bytes = max(chunk.stored_size(spec), chunk.stored_size(draft or spec))
        self._spec, self._model_name = spec, model_name
        # The draft's digest goes into its keys. To a store, its objects are more objects of the target.
        self._draft_model = draft.model if draft else ""
        self._draft_spec = spec._replace(shape=draft.shape) if draft else None

    def keys(self, tokens: Sequence[int], cache_salt: str | None, adapter_digest: bytes | None = None) -> ObjectKeys:
        digests = DigestChain(root_digest(scoped_salt(cache_salt, adapter_digest)), tokens, self._spec.shape[2])
        label = Label(self._model_name, tenant_of(cache_salt, self._secret))
        return SealedKeys(self._spec, self._draft_model, digests, label, self._name)

    def tenants(self, cache_salt: str) -> Collection[str]:
        return tenants_of(cache_salt, self._secret)

    def block_mark(self, block_digest: bytes) -> int:
        return int.from_bytes(self._name(sha256(b"m" + block_digest + self._spec.model.encode()).digest())[:MARK_BYTES])

    def seal(self, key: ObjectKey, buffer: memoryview) -> None:
        chunk.seal(self._spec_of(key), key, buffer)

    def unseal(self, key: ObjectKey, buffer: memoryview) -> bool:
        return chunk.verify(self._spec_of(key), key, buffer)

    def source(self, url: str) -> StoreSource:
        return StoreSource(parse_url(url), self._spec, draft_spec=self._draft_spec)

    def _spec_of(self, key: ObjectKey) -> ChunkSpec:
        return _object_spec(self._spec, key.tokens, key.part)

    def _name(self, digest: bytes) -> bytes:
        return digest
