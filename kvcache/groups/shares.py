"""Which bytes of a stored object each rank holds. Objects have whole heads, so engines of any size can share them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncllm.kvcache.groups.layers import RecurrentCache, own_heads
from asyncllm.kvcache.groups.layout import FLOAT_BYTES, PoolLayout
from asyncllm.kvcache.groups.parts import Content, Part, Piece

Bytes = NDArray[np.uint8]


class RankCopy(NamedTuple):
    """A copy between one rank's pool and a buffer, in the terms of that rank's `PagedKV`."""

    blocks: Sequence[int]
    content: Content
    nbytes: int  # of the buffer
    extent: range  # the buffer's bytes that belong to the object. The others belong to neighbouring pieces


class ObjectShare(NamedTuple):
    """What one rank holds of one object."""

    copy: RankCopy
    # Given the object's payload and the copy's extent, it yields views of the bytes that they have in common.
    pairs: Callable[[Bytes, Bytes], Iterator[tuple[Bytes, Bytes]]]
    is_repeat: bool = False  # the rank before holds the same


class ObjectShares:
    def __init__(self, whole: PoolLayout) -> None:
        self._whole, self._own, self._ranks = whole, whole.of_rank(), whole.ranks
        states = (cache for cache in whole.caches if isinstance(cache, RecurrentCache))
        self._stretches = [length for cache in states for length in cache.stretches]

    def of(self, blocks: Sequence[int], content: Content) -> Iterator[tuple[int, ObjectShare]]:
        """Each rank that holds some of the object, with its share."""
        for rank in range(self._ranks):
            if isinstance(content, Part):
                yield rank, self._of_part(rank, blocks, content)
            elif share := self._of_piece(rank, blocks, content):
                yield rank, share

    def payload_bytes(self, blocks: Sequence[int], content: Content) -> int:
        if isinstance(content, Piece):
            return content.tokens * self._whole.token_bytes
        return 2 * self._tokens(blocks, content) * sum(content.widths) * self._whole.dtype.itemsize

    def _tokens(self, blocks: Sequence[int], part: Part) -> int:
        return len(blocks) // len(part.groups) * self._whole.block_size

    def _of_part(self, rank: int, blocks: Sequence[int], part: Part) -> ObjectShare:
        tokens, itemsize = self._tokens(blocks, part), self._whole.dtype.itemsize
        groups = [self._whole.places[layer][0] for layer in part.layers]
        layouts = [self._whole.groups[group].layout for group in groups]
        own_part = replace(part, widths=tuple(self._own.groups[group].layout.width for group in groups))
        heads = [own_heads(layout.kv_heads, rank, self._ranks) for layout in layouts]

        def by_layer(payload: Bytes, widths: Sequence[int]) -> Iterator[Bytes]:
            """Each as `[2, tokens, bytes]`."""
            ends = [*accumulate(tokens * width * itemsize for width in widths)]
            planes = payload[: 2 * ends[-1]].reshape(2, -1)
            return (layer.reshape(2, tokens, -1) for layer in np.split(planes, ends[:-1], axis=1))

        def pairs(payload: Bytes, extent: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
            layers = zip(by_layer(payload, part.widths), by_layer(extent, own_part.widths), layouts, heads, strict=True)
            for whole, own, layout, kept in layers:
                size = layout.head_size * itemsize
                yield whole[..., kept.start * size : kept.stop * size], own[..., : len(kept) * size]
                if layout.is_scaled:  # all heads' scales follow all heads' codes
                    scales, own_scales = whole[..., layout.kv_heads * size :], own[..., len(kept) * size :]
                    first, end = kept.start * FLOAT_BYTES, kept.stop * FLOAT_BYTES
                    yield scales[..., first:end], own_scales[..., : end - first]

        nbytes = self.payload_bytes(blocks, own_part)
        is_repeat = rank > 0 and heads == [own_heads(layout.kv_heads, rank - 1, self._ranks) for layout in layouts]
        return ObjectShare(RankCopy(blocks, own_part, nbytes, range(nbytes)), pairs, is_repeat)

    def _of_piece(self, rank: int, table: Sequence[int], piece: Piece) -> ObjectShare | None:
        """A rank keeps its floats in the whole state's order, so those of one piece lie side by side in its own."""
        first, end = (page * self._whole.page_floats for page in (piece.pages.start, piece.pages.stop))
        runs, before = [], 0  # `before` counts the rank's floats that come before the piece
        for start, length in zip(accumulate(self._stretches, initial=0), self._stretches, strict=False):
            each = length // self._ranks
            kept = range(start + rank * each, start + (rank + 1) * each)
            before += len(kept[: max(first - kept.start, 0)])
            if run := range(max(kept.start, first), min(kept.stop, end)):
                runs.append(range((run.start - first) * FLOAT_BYTES, (run.stop - first) * FLOAT_BYTES))
        if not runs:
            return None

        def pairs(payload: Bytes, extent: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
            for run, at in zip(runs, accumulate(map(len, runs), initial=0), strict=False):
                yield payload[run.start : run.stop], extent[at : at + len(run)]

        page_bytes = self._own.page_floats * FLOAT_BYTES
        page, skipped = divmod(before * FLOAT_BYTES, page_bytes)
        extent = range(skipped, skipped + sum(map(len, runs)))
        pages = range(page, page - (-extent.stop // page_bytes))
        own_piece = Piece(piece.index, pages, len(pages) * self._own.block_size)
        return ObjectShare(RankCopy(table, own_piece, len(pages) * page_bytes, extent), pairs)
