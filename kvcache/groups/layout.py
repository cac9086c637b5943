"""Sorts a model's layers into cache groups, whose blocks are all of one size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple, Self

import torch

from asyncllm.kvcache.groups.layers import Cache, LayerCache, RecurrentCache, SharedCache
from asyncllm.kvcache.groups.parts import Part, Piece
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.spans import SpanGrid
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.operands import KVLayout, kv_width

# A block's size is chosen to take the least memory for a sequence of this length...
USUAL_TOKENS = 8192
# ...where each group counts as this share more, since every step has to fill in a block table for it.
GROUP_COST = 0.005
FLOAT_BYTES = 4  # a recurrent state is float32, whatever the KV is


class CacheGroup(NamedTuple):
    layers: Sequence[int]
    window: int
    layout: KVLayout


class _Kind(NamedTuple):
    """Only layers of one kind may share a group."""

    is_draft: bool
    cache: LayerCache
    width: int  # in one rank's pool


class PoolLayout:
    """Layers of one shape and window fill as many groups as they need. Those that keep every token come first.

    Gemma 3 with 34 layers has a group of its 5 full layers, and 6 groups of up to 5 of its 29 window layers.

    A draft model's layers are numbered after those of its target, the model that is served. So are its groups.

    With several ranks, this describes whole heads, as they are stored, and `of_rank` describes each rank's pool. Both
    have the same groups and numbers of blocks, so one block table serves all ranks. A draft model is not shared out.
    """

    def __init__(
        self,
        caches: Sequence[Cache],
        block_size: int,
        dtype: torch.dtype,
        draft_caches: Sequence[Cache] = (),
        ranks: int = 1,
    ) -> None:
        """`caches` has an entry for each of the model's layers."""
        self.block_size, self.dtype, self.ranks = block_size, dtype, ranks
        if not any(isinstance(cache, LayerCache) for cache in caches):
            raise UnsupportedError("a model needs at least one attention layer")
        self.first_draft_layer = first = len(caches)
        renumbered = (SharedCache(first + one.layer) if isinstance(one, SharedCache) else one for one in draft_caches)
        self.caches = [*caches, *renumbered]
        self._arrange(self._group_layers())
        if self.state_floats and (len(self.groups) > 1 or self.groups[0].window):
            raise UnsupportedError("beside recurrent layers, all attention layers must be alike and have no window")
        # Where ranks repeat KV heads, their blocks shrink less than their states do, so a state takes fewer blocks.
        self.state_blocks = self.of_rank().state_pages

    def of_rank(self) -> Self:
        own = copy(self)
        own.caches, own.ranks = self._rank_caches, 1
        own._arrange([group.layers for group in self.groups])
        return own

    @property
    def _rank_caches(self) -> list[Cache]:
        first = self.first_draft_layer
        return [*(cache.of_rank(self.ranks) for cache in self.caches[:first]), *self.caches[first:]]

    def _group_layers(self) -> list[Sequence[int]]:
        layer_kinds = {
            layer: _Kind(layer >= self.first_draft_layer, cache, kv_width(own.kv_heads, own.head_size, self.dtype))
            for layer, (cache, own) in enumerate(zip(self.caches, self._rank_caches, strict=True))
            if isinstance(cache, LayerCache) and isinstance(own, LayerCache)
        }
        kinds = defaultdict[_Kind, list[int]](list)
        for layer, kind in sorted(layer_kinds.items(), key=lambda entry: (entry[1].is_draft, entry[1].cache.window)):
            kinds[kind].append(layer)
        width = _choose_block_width({kind: len(layers) for kind, layers in kinds.items()})
        return [
            layers[start : start + width // kind.width]
            for kind, layers in kinds.items()
            for start in range(0, len(layers), width // kind.width)
        ]

    def _arrange(self, grouping: Sequence[Sequence[int]]) -> None:
        caches, first = self.caches, self.first_draft_layer
        self.groups: list[CacheGroup] = []
        for layers in grouping:
            cache = caches[layers[0]]
            assert isinstance(cache, LayerCache)
            layout = KVLayout(len(layers), cache.kv_heads, cache.head_size, self.block_size, self.dtype)
            self.groups.append(CacheGroup(layers, cache.window, layout))
        self.target_groups = range(sum(group.layers[0] < first for group in self.groups))
        self.draft_groups = range(len(self.target_groups), len(self.groups))

        # By layer: its group, and its index there.
        self.places = {
            layer: (group, index) for group, one in enumerate(self.groups) for index, layer in enumerate(one.layers)
        }
        for layer, shared in enumerate(caches):
            if isinstance(shared, SharedCache):
                self.places[layer] = self.places[shared.layer]

        # What is stored of the target does not depend on the draft, so engines with and without one share it.
        self.whole = self._part(self.target_groups)
        self.parts = self._split_by_window(self.whole)
        self.draft_whole = self._part(self.draft_groups) if self.draft_groups else None
        self.draft_parts = self._split_by_window(self.draft_whole) if self.draft_whole else []

        # The recurrent layers' states lie end to end, in as many blocks as that takes.
        floats = {layer: cache.floats for layer, cache in enumerate(caches) if isinstance(cache, RecurrentCache)}
        *offsets, self.state_floats = accumulate(floats.values(), initial=0)
        self.state_offsets = dict(zip(floats, offsets, strict=True))
        self.page_floats = self.block_bytes // FLOAT_BYTES

    @property
    def block_bytes(self) -> int:
        return max(group.layout.token_bytes for group in self.groups) * self.block_size

    @property
    def state_pages(self) -> int:
        """How many blocks of this layout a state would fill. It is stored as that many pages."""
        return -(-self.state_floats // self.page_floats)

    @property
    def state_bytes(self) -> int:
        return FLOAT_BYTES * self.state_floats

    @property
    def token_bytes(self) -> int:
        return sum(group.layout.token_bytes for group in self.groups)

    @property
    def padded_token_bytes(self) -> int:
        """What a token takes in the pool while every layer has it."""
        return len(self.groups) * self.block_bytes // self.block_size

    @property
    def shapes(self) -> list[KVLayout]:
        """One group's layout for each shape of KV that the kernels must serve."""
        return [*{(group.layout.kv_heads, group.layout.head_size): group.layout for group in self.groups}.values()]

    @property
    def is_uniform(self) -> bool:
        """Whether each of the target's layers has KV of its own, and all of one shape."""
        shapes = {
            (self.groups[group].layout.kv_heads, self.groups[group].layout.head_size) for group in self.whole.groups
        }
        return len(shapes) == 1 and len(self.whole.layers) == self.first_draft_layer

    def retentions(self, chunk_size: int = 0) -> list[Retention]:
        """Each group's. `chunk_size` is 0 without a store."""
        run_blocks = max(chunk_size // self.block_size, 1)
        return [Retention(self.block_size, group.window, run_blocks) for group in self.groups]

    def pieces(self, grid: SpanGrid, keeps_tails: bool) -> list[Piece]:
        """Those of a snapshot. All are as large as a chunk, except that the last may be as small as a tail."""
        sizes = [grid.chunk_size, *(grid.tail_sizes if keeps_tails else ())]
        pages, most = range(self.state_pages), grid.chunk_size // self.block_size
        runs = (pages[first : first + most] for first in pages[::most])
        return [
            Piece(index, run, min(size for size in sizes if size >= len(run) * self.block_size))
            for index, run in enumerate(runs)
        ]

    def _split_by_window(self, whole: Part) -> list[Part]:
        windows = dict.fromkeys(self.groups[group].window for group in whole.groups)
        by_window = ([group for group in whole.groups if self.groups[group].window == one] for one in windows)
        return [whole] if len(windows) == 1 else [*map(self._part, by_window)]

    def _part(self, groups: Sequence[int]) -> Part:
        layers = tuple(sorted(layer for group in groups for layer in self.groups[group].layers))
        widths = tuple(self.groups[self.places[layer][0]].layout.width for layer in layers)
        is_draft = groups[0] in self.draft_groups
        is_whole = len(groups) == len(self.draft_groups if is_draft else self.target_groups)
        return Part(tuple(groups), layers, widths, is_whole, is_draft)


def _choose_block_width(layer_counts: Mapping[_Kind, int]) -> int:
    """The most that the widths of one group's layers may add up to. A group that has less leaves padding."""

    def cost(width: int) -> float:
        groups = {kind: -(-count // (width // kind.width)) for kind, count in layer_counts.items()}
        tokens = sum(count * min(kind.cache.window or USUAL_TOKENS, USUAL_TOKENS) for kind, count in groups.items())
        return width * tokens * (1 + GROUP_COST * sum(groups.values()))

    widths = {kind.width * layers for kind, count in layer_counts.items() for layers in range(1, count + 1)}
    return min(sorted(width for width in widths if width >= max(kind.width for kind in layer_counts)), key=cost)
