"""The layers whose KV a stored object holds."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Part:
    """All layers that have one window, so that a load can take every chunk of some parts, and only the last of others.

    An object's payload has each layer's keys in turn, and then each layer's values. How the layers are grouped in the
    pool has no effect on that, or on the object's key.
    """

    groups: tuple[int, ...]
    layers: tuple[int, ...]  # in the model's order
    widths: tuple[int, ...]  # of each layer: kv_heads * head_size
    is_whole: bool  # it has all of the model's layers, whatever their windows

    def chunk_shape(self, tokens: int) -> tuple[int, int, int, int]:
        """Layers that differ in width have no common shape, so they count as one wide layer."""
        if len(set(self.widths)) == 1:
            return (2, len(self.layers), tokens, self.widths[0])
        return (2, 1, tokens, sum(self.widths))
