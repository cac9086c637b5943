"""All ranks' pools as one, for offload. An object passes through the leader, which joins or splits its heads."""

import threading
from collections.abc import Sequence

import numpy as np

from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.parts import Content, Piece
from asyncllm.kvcache.groups.shares import Bytes, ObjectShare, ObjectShares
from asyncllm.kvcache.paged import ChunkBuffer, KVPool, PagedKV
from asyncllm.ops.backend import Ops
from asyncllm.ranks.channels import Channels
from asyncllm.ranks.kv_copies import reading, writing
from asyncllm.ranks.watchdog import Watchdog


class WholeKV(KVPool):
    def __init__(
        self, ops: Ops, layout: PoolLayout, own: PagedKV, followers: Sequence[Channels], watchdog: Watchdog
    ) -> None:
        """`layout` is that of whole heads, and `own` is the leader's pool."""
        super().__init__(ops, layout, own.num_blocks)
        self._own, self._shares, self._watchdog = own, ObjectShares(layout), watchdog
        self._channels = dict(enumerate(followers, 1))
        self._gathering, self._scattering = threading.Lock(), threading.Lock()

    def prefault(self, blocks: range) -> None:
        with self._gathering, self._watchdog.together():
            for channels in self._channels.values():
                channels.gathers.send(blocks)
        self._own.prefault(blocks)

    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        if (part := part or self.layout.whole).is_draft:
            return self._own.gather(blocks, buffer, part)
        payload = np.frombuffer(buffer.view, np.uint8, self._shares.payload_bytes(blocks, part))
        if isinstance(part, Piece) or self.layout.groups[0].layout.is_scaled:
            payload.fill(0)  # no rank holds the padding, where the buffer may have another tenant's bytes
        shares = {rank: share for rank, share in self._shares.of(blocks, part) if not share.is_repeat}
        if own := shares.pop(0, None):
            with reading(self._own, own.copy) as window:
                _join(own, window, payload)
        stage = self.take_buffer(len(buffer.view))
        try:
            with self._gathering, self._watchdog.together(), self._watchdog.waiting():
                for rank, share in shares.items():
                    self._channels[rank].gathers.send(share.copy)
                for rank, share in shares.items():
                    self._channels[rank].gathers.receive_into(window := stage.view[: len(share.copy.window)])
                    _join(share, window, payload)
        finally:
            stage.release()

    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        if (part := part or self.layout.whole).is_draft:
            return self._own.scatter(blocks, buffer, part)
        payload, shares = np.frombuffer(buffer.view, np.uint8), dict(self._shares.of(blocks, part))
        own, stage = shares.pop(0, None), self.take_buffer(len(buffer.view))
        try:
            with self._scattering:
                if own:
                    with writing(self._own, own.copy) as window:
                        _split(own, payload, window)
                with self._watchdog.together(), self._watchdog.waiting():
                    for rank, share in shares.items():
                        _split(share, payload, window := stage.view[: len(share.copy.window)])
                        self._channels[rank].scatters.send(share.copy)
                        self._channels[rank].scatters.send_bytes(window)
                    for rank in shares:
                        self._channels[rank].scatters.receive()
        finally:
            stage.release()


def _join(share: ObjectShare, window: memoryview, payload: Bytes) -> None:
    for whole, own in share.pairs(payload, np.frombuffer(window, np.uint8)):
        np.copyto(whole, own)


def _split(share: ObjectShare, payload: Bytes, window: memoryview) -> None:
    for whole, own in share.pairs(payload, np.frombuffer(window, np.uint8)):
        np.copyto(own, whole)
