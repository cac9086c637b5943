"""Puts a prompt's chunks and tails in every tier ahead of time, and the snapshot that a hybrid model resumes from."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.engine.offload.load import fetch_object
from asyncllm.engine.offload.snapshot_objects import SnapshotObjects
from asyncllm.kvcache.groups.parts import Content
from asyncllm.kvcache.groups.recurrent.policy import SnapshotPolicy
from asyncllm.kvcache.spans import outermost
from asyncllm.types.inputs import Prompt


class Prefetched(NamedTuple):
    """A hybrid model's KV is of no use without its snapshot, so a tier that lacks that counts as having nothing."""

    chunks: int  # how many whole chunks every tier has
    tokens: int  # the fewest tokens that any tier has
    is_complete: bool  # whether every tier has all that it can keep


class _Share(NamedTuple):
    """What one tier should hold of one part, or of one piece of a snapshot."""

    tier: Tier
    part: Content
    start: int  # a hit on the whole prompt needs nothing of it before this position
    spans: list[range]
    prefill_length: int  # a request with this many of the prompt's tokens supplies it
    is_for_snapshot: bool = False

    def tokens(self, held: list[range]) -> int:
        return self.start + sum(map(len, outermost(held)))

    def is_complete(self, held: list[range]) -> bool:
        return self.tokens(held) == self.tokens(self.spans)


async def prefetch(offload: KVOffload, prompt: Prompt, prefill: Callable[[int, bool], Awaitable[None]]) -> Prefetched:
    """`prefill` runs that many of the prompt's tokens as a request, and is told whether to compute them all."""
    keys = offload.format.keys(prompt.token_ids, prompt.cache_salt, prompt.adapter_digest)
    shares = _kv_shares(offload, len(prompt.token_ids))
    if offload.layout.state_blocks:
        shares += _snapshot_shares(offload, len(prompt.token_ids))
    # A hit brings only the last window, which is too little for a store that keeps all layers of every chunk.
    by_window = [*offload.layout.parts, *offload.layout.draft_parts]
    may_recompute = any(share.part.is_whole and share.part not in by_window for share in shares)
    last_count, has_lost_a_tier = -1, False
    while True:
        shares = [share for share in shares if offload.parts.has_draft or not share.part.is_draft]
        answers = await asyncio.gather(*(_held(share, keys, offload.copier, read=last_count < 0) for share in shares))
        down = {share.tier for share, held in zip(shares, answers, strict=True) if held is None}
        found = [(share, held or []) for share, held in zip(shares, answers, strict=True) if share.tier not in down]
        shares, has_lost_a_tier = [share for share, _ in found], has_lost_a_tier or bool(down)
        lacking = [share for share, held in found if not share.is_complete(held)]
        # Blocks may be reused before a slow tier has taken them, and then it takes another round.
        count = sum(share.tokens(held) for share, held in found)
        is_stuck = count <= last_count
        if not lacking or (is_stuck and not may_recompute):
            if has_lost_a_tier or any(share.is_for_snapshot for share in lacking):
                return Prefetched(0, 0, False)
            chunks = _count_chunks(offload.grid.chunks(0, len(prompt.token_ids)), found)
            return Prefetched(chunks, min(share.tokens(held) for share, held in found), not lacking)
        last_count, may_recompute = count, may_recompute and not is_stuck
        await prefill(max(share.prefill_length for share in lacking), is_stuck)
        for share in shares:
            await share.tier.until_written([keys.of(span, share.part) for span in share.spans])


def _count_chunks(chunks: list[range], found: list[tuple[_Share, list[range]]]) -> int:
    kv = [(share, held) for share, held in found if not share.is_for_snapshot]
    return sum(all(chunk.stop <= share.start or chunk in held for share, held in kv) for chunk in chunks)


def _kv_shares(offload: KVOffload, length: int) -> list[_Share]:
    grid, retentions, shares = offload.grid, offload.layout.retentions(offload.grid.chunk_size), []
    for tier in offload.tiers:
        tails = grid.tails(grid.chunk_start(length), length) if tier.keeps_tails else []
        end = (grid.block_start if tier.keeps_tails else grid.chunk_start)(length)
        for part in offload.parts.of(tier):
            start = min(retentions[group].first_to_resume(end - 1) for group in part.groups) * grid.block_size
            shares.append(_Share(tier, part, start, grid.chunks(start, length) + tails, end))
    return shares


def _snapshot_shares(offload: KVOffload, length: int) -> list[_Share]:
    """The snapshot near the prompt's end, and the tails that end there."""
    grid, layout, shares = offload.grid, offload.layout, []
    policy = SnapshotPolicy(grid, layout.state_pages)
    for tier in offload.tiers:
        objects = SnapshotObjects.of(tier, layout, grid)
        if (position := objects.round_down(policy.near_end(length))) <= 0:
            continue
        # The shortest prompt that gets its snapshot there. A longer one might resume behind it, and so never make it.
        shortest = next(one for one in range(position, length + 1) if policy.near_end(one) == position)
        share = partial(_Share, tier, prefill_length=shortest, is_for_snapshot=True)
        start, span = grid.chunk_start(position), objects.span(position)
        shares.append(share(layout.whole, start, grid.tails(start, position)))
        shares += [share(piece, span.start, [span]) for piece in objects.pieces]
    return shares


async def _held(share: _Share, keys: ObjectKeys, copier: ChunkCopier, read: bool) -> list[range] | None:
    """Which objects a load would get, or None if the tier is down. With `read`, each is fetched, to find damage."""
    tier, key_of = share.tier, partial(keys.of, part=share.part)
    spans = share.spans[::-1]  # as a load uses them
    if (found := await tier.look_up([*map(key_of, spans)], insist=True)) is None:
        return None
    listed = outermost(span for span, is_listed in zip(spans, found, strict=True) if is_listed)
    if read:
        for span in reversed(listed):
            await _check(tier, key_of(span), copier)
    return [span for span in listed if not tier.distrusts(key_of(span))]


async def _check(tier: Tier, key: ObjectKey, copier: ChunkCopier) -> None:
    """Read the object and verify it. If that fails in any way, the tier is told to write it again."""
    if tier.is_closed or tier.stats.reads.wait_seconds or (buffer := await fetch_object(tier, key, copier)) is None:
        tier.distrust(key)
    elif tier.is_closed:
        buffer.release()
    elif not await asyncio.shield(asyncio.wrap_future(copier.verify(key, buffer))):
        tier.stats.objects["corrupt"] += 1
        tier.distrust(key)
