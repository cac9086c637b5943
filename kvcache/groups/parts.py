"""What a stored object holds: the KV of some layers, or a piece of a snapshot."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Part:
    """All layers that have one window, so that a load can take every chunk of some parts, and only the last of others.

    An object's payload has each layer's keys in turn, and then each layer's values. How the layers are grouped in the
    pool has no effect on that, or on the object's key.
    """

    groups: tuple[int, ...]
    layers: tuple[int, ...]  # in the model's order
    widths: tuple[int, ...]  # each layer's `kv_width`
    is_whole: bool  # it has all of its model's layers, whatever their windows
    is_draft: bool = False  # that model is the draft model

    def chunk_shape(self, tokens: int) -> tuple[int, int, int, int]:
        """Layers that differ in width have no common shape, so they count as one wide layer."""
        if len(set(self.widths)) == 1:
            return (2, len(self.layers), tokens, self.widths[0])
        return (2, 1, tokens, sum(self.widths))


@dataclass(frozen=True)
class Piece:
    """A snapshot may be many times larger than a chunk, so it is stored in pieces of the sizes of chunks and tails.

    That way every store takes it, and its pieces load side by side through the buffers that chunks use. The payload is
    the state's floats from the piece's first page on, and zeros behind the state's end.
    """

    index: int
    pages: range  # those of the state that it holds. With one rank, each is a block of the state's table
    tokens: int  # it is as large as that many tokens' KV
    is_whole = is_draft = False

    @property
    def groups(self) -> tuple[int]:
        """To a load, each piece is one more group that a hit needs, after the one group with KV."""
        return (1 + self.index,)


Content = Part | Piece
