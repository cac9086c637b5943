"""All ranks' pools as one, for offload. An object passes through the leader, which joins or splits its heads."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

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
    """Each rank has a thread here for each direction. So the ranks copy side by side, but one object at a time each."""

    def __init__(
        self, ops: Ops, layout: PoolLayout, own: PagedKV, followers: Sequence[Channels], watchdog: Watchdog
    ) -> None:
        """`layout` is that of whole heads, and `own` is the leader's pool."""
        super().__init__(ops, layout, own.num_blocks)
        self._own, self._shares, self._watchdog = own, ObjectShares(layout), watchdog
        self._channels = dict(enumerate(followers, 1))
        self._gatherers = [ThreadPoolExecutor(1, "asyncllm-gather-rank") for _ in range(layout.ranks)]
        self._scatterers = [ThreadPoolExecutor(1, "asyncllm-scatter-rank") for _ in range(layout.ranks)]

    def prefault(self, blocks: range) -> None:
        with self._watchdog.together():
            for rank, channels in self._channels.items():
                self._gatherers[rank].submit(channels.gathers.send, blocks).result()
        self._own.prefault(blocks)

    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        if (part := part or self.layout.whole).is_draft:
            return self._own.gather(blocks, buffer, part)
        payload = np.frombuffer(buffer.view, np.uint8, self._shares.payload_bytes(blocks, part))
        if isinstance(part, Piece) or self.layout.groups[0].layout.is_scaled:
            payload.fill(0)  # no rank holds the padding, where the buffer may have another tenant's bytes
        shares = {rank: share for rank, share in self._shares.of(blocks, part) if not share.is_repeat}
        _on_each_rank(self._gatherers, self._gather_share, shares, payload)

    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        if (part := part or self.layout.whole).is_draft:
            return self._own.scatter(blocks, buffer, part)
        if max(blocks) < 0:  # none is wanted, and `writing` must not read them either
            return None
        payload, shares = np.frombuffer(buffer.view, np.uint8), dict(self._shares.of(blocks, part))
        _on_each_rank(self._scatterers, self._scatter_share, shares, payload)

    def close(self) -> None:
        for thread in (*self._gatherers, *self._scatterers):
            thread.shutdown()

    def _gather_share(self, rank: int, share: ObjectShare, payload: Bytes) -> None:
        if rank == 0:
            with reading(self._own, share.copy) as extent:
                return _join(share, extent, payload)
        channel = self._channels[rank].gathers
        with self.borrowed_buffer(len(share.copy.extent)) as stage:
            with self._watchdog.together(), self._watchdog.waiting():
                channel.send(share.copy)
                channel.receive_into(stage.view)
            _join(share, stage.view, payload)

    def _scatter_share(self, rank: int, share: ObjectShare, payload: Bytes) -> None:
        if rank == 0:
            with writing(self._own, share.copy) as extent:
                return _split(share, payload, extent)
        channel = self._channels[rank].scatters
        with self.borrowed_buffer(len(share.copy.extent)) as stage:
            _split(share, payload, stage.view)
            with self._watchdog.together(), self._watchdog.waiting():
                channel.send(share.copy)
                channel.send_bytes(stage.view)
                channel.receive()


def _on_each_rank(
    threads: Sequence[ThreadPoolExecutor],
    copy: Callable[[int, ObjectShare, Bytes], None],
    shares: Mapping[int, ObjectShare],
    payload: Bytes,
) -> None:
    """Even if one fails, it waits for the rest, since the caller then gives the buffer and the blocks to others."""
    for done in wait([threads[rank].submit(copy, rank, share, payload) for rank, share in shares.items()]).done:
        done.result()


def _join(share: ObjectShare, extent: memoryview, payload: Bytes) -> None:
    for whole, own in share.pairs(payload, np.frombuffer(extent, np.uint8)):
        np.copyto(whole, own)


def _split(share: ObjectShare, payload: Bytes, extent: memoryview) -> None:
    for whole, own in share.pairs(payload, np.frombuffer(extent, np.uint8)):
        np.copyto(own, whole)
