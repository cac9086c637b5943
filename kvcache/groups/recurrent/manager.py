"""Gives the sequences of a hybrid model their first blocks: those of their KV, and a working state."""

from array import array
from collections.abc import Callable, Iterable, Sequence

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.manager import CacheManager, Hit, Text
from asyncllm.kvcache.groups.recurrent.policy import LEAST_GAIN, SnapshotPolicy
from asyncllm.kvcache.groups.recurrent.snapshots import SnapshotCache
from asyncllm.kvcache.groups.recurrent.tables import HybridTables
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.groups.tables import BlockTables


class HybridManager(CacheManager):
    """There is one group with KV, which keeps every token. The second entry of a hit's `shared` is its snapshot."""

    has_states = True
    least_gain = LEAST_GAIN

    def __init__(
        self, pool: BlockPool, retentions: Sequence[Retention], state_blocks: int, policy: SnapshotPolicy
    ) -> None:
        super().__init__(pool, retentions)
        self._state_blocks, self._policy, self._snapshots = state_blocks, policy, SnapshotCache(pool, state_blocks)

    def most_blocks(self, length: int, rows: int = 1) -> int:
        return super().most_blocks(length, rows) + self._state_blocks

    def find(self, digest: Callable[[int], bytes], most: int) -> Hit:
        kv = super().find(digest, most)
        # A step reads the snapshot and writes the working state, so the pool must hold both beside the prompt's KV.
        if most + 1 + 2 * self._state_blocks <= self.pool.num_blocks:
            for blocks in range(kv.blocks, 0, -1):
                if snapshot := self._snapshots.find(digest(blocks - 1)):
                    return Hit(blocks, [kv.shared[0][:blocks], [*snapshot]], kv.matched)
        return Hit(0, [[], []], kv.matched)

    def admit(self, hit: Hit, text: Text, rows: int, promised: int) -> HybridTables | None:
        """It also waits until there is room for one snapshot, or a busy engine would never make or load any."""
        (kv, snapshot), size = hit.shared, self._state_blocks
        new, shared = -(-len(text.tokens) // self._block_size) - hit.blocks + size, snapshot + kv
        spare = min(size, self.pool.num_blocks - new - len(shared))
        if (blocks := self.pool.take(new, shared, spare + promised)) is None:
            return None
        own, working = blocks[len(snapshot) : -size], array("i", blocks[-size:])
        matched = hit.matched * self._block_size
        tables = HybridTables(self._snapshots, self._policy, self.retentions, text, own, working, matched)
        if snapshot:
            tables.resume(hit.blocks * self._block_size, array("i", snapshot))
        return tables

    def promised_blocks(self, running: Iterable[tuple[BlockTables, int]], rows: int) -> int:
        """Each prompt that is under way keeps the room for its snapshot."""
        return self._state_blocks * sum(tables.has_snapshots_ahead for tables, _ in running)
