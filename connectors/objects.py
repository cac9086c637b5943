"""What our own stores keep: objects of several kinds and sizes, each with a label that says whose it is.

The public `Store` protocol knows only chunks, which all have one size. `ObjectStore` extends it, and the engine sees
every store through that: one from another package is wrapped in a `WholeChunkStore`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple, Protocol, Self, runtime_checkable

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, Opener, Store, StoreError
from asyncllm.kvcache.groups.parts import Content


class Kind(StrEnum):
    CHUNK = "chunk"
    TAIL = "tail"  # some of the blocks behind a prompt's or an answer's last whole chunk
    WINDOW = "window"  # the window layers' share of a chunk or tail, whose tokens another object has too
    DRAFT = "draft"  # a draft model's KV for a chunk or tail
    SNAPSHOT = "snapshot"  # a piece of a recurrent state, as large as a chunk or a tail

    @property
    def has_own_tokens(self) -> bool:
        """Whether a listing counts its tokens. The other kinds only add to a chunk or a tail."""
        return self in (Kind.CHUNK, Kind.TAIL)


class Label(NamedTuple):
    """Whose an object is. It is for operators, who list and erase by it: no hit depends on it."""

    model: str  # the name that the engine served the model under
    tenant: str  # from `secret.tenant_of`; empty for a request without a cache salt


class ObjectKey(bytes):
    """A key that also describes its object. It is `bytes` so that it can be passed to any `Store`.

    The bytes alone name the object: two keys with the same bytes have the same kind and size.
    """

    kind: Kind
    tokens: int
    size: int  # of the stored value, in bytes
    label: Label | None
    part: Content | None  # what it holds; None for the KV of all of the target's layers
    # A short name for each of its blocks, so that a listing can count a token once however many objects have it. It is
    # filled in only for a write.
    block_marks: Sequence[int] = ()

    def __new__(
        cls, digest: bytes, kind: Kind, tokens: int, size: int, label: Label | None, part: Content | None = None
    ) -> Self:
        key = super().__new__(cls, digest)
        key.kind, key.tokens, key.size, key.label, key.part = kind, tokens, size, label, part
        return key


def described(key: bytes, spec: ChunkSpec) -> ObjectKey:
    """A plain key, as the `Store` protocol has it, names a whole chunk with no label."""
    return (
        key if isinstance(key, ObjectKey) else ObjectKey(key, Kind.CHUNK, spec.shape[2], chunk.stored_size(spec), None)
    )


class ObjectStore(Store):
    """A `Store` that also takes the values of `ObjectKey`s, which may have other sizes than a chunk."""

    keeps_tails = True
    can_erase = False

    @abstractmethod
    async def connect(self) -> str:
        """Check that the store can be used, and return a few words on how it is reached, such as its protocol's mode.

        If it can't be used, the StoreError says what to do about that. The other calls don't need this one first.
        """

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Like `contains`, but each object that is there counts as just used, the last key most recently."""
        return await self.contains(keys)

    async def used_bytes(self) -> int | None:
        """How much the store holds, of all models, or None if it can't tell. It takes no scan of the store."""
        return None

    async def erase(self, tenants: Collection[str]) -> int:
        """Delete every object, of any model, whose label has one of these tenants. It needs `can_erase`.

        Returns how many objects with no label it has left, which might be these tenants' too.
        """
        raise StoreError("this store can't delete")


class WholeChunkStore(ObjectStore):
    """A store that implements only the public protocol."""

    keeps_tails = False

    def __init__(self, store: Store) -> None:
        self._store = store

    async def connect(self) -> str:
        await self._store.contains([bytes(32)])
        return "whole chunks only"

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._store.contains([bytes(key) for key in keys])

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self._store_of(key).get(bytes(key), into)

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._store_of(key).put(bytes(key), value)

    async def aclose(self) -> None:
        await self._store.aclose()

    def _store_of(self, key: bytes) -> Store:
        return self._store


class _WithDraftChunks(WholeChunkStore):
    """Such a store takes only one size, so a draft model's chunks go to a second, which is opened with their spec."""

    def __init__(self, store: Store, open_draft_store: Callable[[], Store]) -> None:
        super().__init__(store)
        self._open_draft_store = open_draft_store
        self._draft_store: Store | None = None

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        found: dict[bytes, bool] = {}
        for own in ([key for key in keys if _is_draft(key) == is_draft] for is_draft in (False, True)):
            if own:
                found.update(zip(own, await self._store_of(own[0]).contains([*map(bytes, own)]), strict=True))
        return [found[key] for key in keys]

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            if self._draft_store is not None:
                await self._draft_store.aclose()

    def _store_of(self, key: bytes) -> Store:
        if not _is_draft(key):
            return self._store
        if self._draft_store is None:
            self._draft_store = self._open_draft_store()
        return self._draft_store


def _is_draft(key: bytes) -> bool:
    return isinstance(key, ObjectKey) and key.kind is Kind.DRAFT


@runtime_checkable
class ClosableOpener(Protocol):
    """An `Opener` whose stores share something that outlives each of them, and that is costly to set up.

    An engine opens a store to greet it at start, and then one for each event loop, all through one opener.
    """

    def __call__(self, spec: ChunkSpec, /) -> Store: ...

    def close(self) -> None:
        """Called at shutdown, from any thread, when its stores are closed. It may block for up to a second."""


class StoreSource(NamedTuple):
    """Opens one URL's store for one engine, as often as needed. All that it opens see the same objects."""

    opener: Opener
    spec: ChunkSpec
    adapt: Callable[[Store], ObjectStore] | None = None
    draft_spec: ChunkSpec | None = None

    def open(self) -> ObjectStore:
        store = self.opener(self.spec)
        if self.adapt:
            return self.adapt(store)
        if isinstance(store, ObjectStore):
            return store
        if self.draft_spec:
            return _WithDraftChunks(store, partial(self.opener, self.draft_spec))
        return WholeChunkStore(store)

    def close(self) -> None:
        if isinstance(self.opener, ClosableOpener):
            self.opener.close()


class ObjectKeys(Protocol):
    """The keys of one list of tokens, which may grow."""

    def of(self, span: range, part: Content | None = None) -> ObjectKey:
        """The key of the chunk or tail at these positions. It stands for every token up to the span's end.

        By default the object has all layers' KV. A `Piece` is of the snapshot at the span's end.
        """


class ObjectFormat(Protocol):
    """How one engine's objects are named and packed. A buffer starts with the raw payload until it is sealed."""

    @property
    def chunk_bytes(self) -> int:
        """The size of a stored chunk, or of a draft model's if that is more. No object is larger."""

    def keys(
        self, tokens: Sequence[int], cache_salt: str | None, adapter_digest: bytes | None = None
    ) -> ObjectKeys: ...

    def tenants(self, cache_salt: str) -> Collection[str]:
        """What the labels of this salt's objects may say."""

    def block_mark(self, block_digest: bytes) -> int:
        """For `ObjectKey.block_marks`, from the block's digest in the prefix cache."""

    def seal(self, key: ObjectKey, buffer: memoryview) -> None:
        """Turn the payload into the stored value, in place. This and `unseal` are called on worker threads."""

    def unseal(self, key: ObjectKey, buffer: memoryview) -> bool:
        """The reverse of `seal`. False if the value is not one that was sealed under this key."""

    def source(self, url: str) -> StoreSource: ...
