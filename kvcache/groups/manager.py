"""Gives sequences their first blocks, from one pool for all cache groups."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.groups.tables import BlockTables, group_digest
from asyncllm.kvcache.identity import DigestChain

# A prompt often comes back with up to this many of its last tokens changed: the same document with another question.
QUESTION_TOKENS = 256


class Text(Protocol):
    """What the cache needs to know of a sequence."""

    tokens: list[int]
    prompt_length: int
    digests: DigestChain
    cache_salt: str | None
    cacheable: bool


class Hit(NamedTuple):
    """A prefix in the local cache."""

    blocks: int  # its length
    shared: list[list[int]]  # each group's blocks that are needed to resume there
    matched: int  # how many blocks the groups that keep every token have, which may be more than its length


class CacheManager:
    has_states = False
    least_gain = 1  # a hit is worth waiting for if it is at least this many blocks longer

    def __init__(self, pool: BlockPool, retentions: Sequence[Retention]) -> None:
        """`retentions` has an entry for each group."""
        self.pool, self.retentions = pool, retentions
        self._block_size = retentions[0].block_size
        self._full = [group for group, retention in enumerate(retentions) if not retention.window]
        self._windowed = [group for group, retention in enumerate(retentions) if retention.window]

    def most_blocks(self, length: int, rows: int = 1) -> int:
        """The most that a sequence of up to `length` tokens holds at once, if it advances by `rows` at a time."""
        return sum(retention.most_blocks(length, rows) for retention in self.retentions)

    def longest_sequence(self, context: int) -> int:
        """How many tokens' KV a sequence can have if it runs alone. With windows on all layers, that may be any."""
        lengths = range(1, max(context, self.pool.num_blocks * self._block_size) + 1)
        return bisect_right(lengths, self.pool.num_blocks, key=self.most_blocks)

    def find(self, digest: Callable[[int], bytes], most: int) -> Hit:
        """The longest prefix of up to `most` blocks that every group can resume. `digest` takes a block's index."""
        found = {group: self._find(group, digest, range(most)) for group in self._full}
        blocks = matched = min(map(len, found.values()), default=most)
        if self._windowed:
            blocks = self._latest_whole_window(digest, matched)
            for group in self._windowed:
                found[group] = self._find(group, digest, range(self._first_block(group, blocks), blocks))
        return Hit(blocks, [found[group][:blocks] for group in range(len(found))], matched)

    def admit(self, hit: Hit, text: Text, rows: int, promised: int) -> BlockTables | None:
        """Blocks for the tokens that a sequence has so far, or None if it has to wait.

        A group that keeps every token takes the whole prompt's blocks now. One with a window takes them step by step,
        but only a prompt that finds room for steps of `rows` gets in, beside what is `promised` to those before it.
        A pool that is too small for such steps must be empty, and the steps are then shorter.
        """
        length, shared = len(text.tokens), [block for own in hit.shared for block in own]
        new = -(-length // self._block_size) - hit.blocks
        firsts = [self._first_block(group, hit.blocks) for group in range(len(self.retentions))]
        taken = new * len(self._full)
        needed = min(self._peak_blocks(firsts, length, rows), self.pool.num_blocks) - len(shared)
        if (blocks := self.pool.take(taken, shared, spare=needed - taken + promised)) is None:
            return None
        held, rest = list(hit.shared), blocks[len(shared) :]
        for place, group in enumerate(self._full):
            held[group] = held[group] + rest[place * new : (place + 1) * new]
        return BlockTables(self.pool, self.retentions, held, firsts, self._resume_points(hit, length))

    def promised_blocks(self, running: Iterable[tuple[BlockTables, int]], rows: int) -> int:
        """How many more the windows of the prompts that are under way may take. Each comes with its length."""
        if not self._windowed:
            return 0
        prompts = ((tables, length) for tables, length in running if tables.capacity < length - 1)
        return sum(max(self._peak_blocks(tables.firsts, length, rows) - tables.held, 0) for tables, length in prompts)

    def _peak_blocks(self, firsts: Sequence[int], length: int, rows: int) -> int:
        """As `most_blocks`, for a prompt whose groups need no block before those at `firsts`."""
        pairs = zip(self.retentions, firsts, strict=True)
        return sum(retention.most_blocks(length - first * self._block_size, rows) for retention, first in pairs)

    def _find(self, group: int, digest: Callable[[int], bytes], indexes: range) -> list[int]:
        digests = map(digest, indexes)
        return self.pool.find((group_digest(one, group) for one in digests) if group else digests)

    def _first_block(self, group: int, blocks: int) -> int:
        return self.retentions[group].first_block(blocks * self._block_size)

    def _latest_whole_window(self, digest: Callable[[int], bytes], blocks: int) -> int:
        """Walks back from that many blocks. A missing block rules out every later point that was still in question."""
        for index in reversed(range(blocks)):
            needing = (group for group in self._windowed if self._first_block(group, blocks) <= index)
            if (first := next(needing, None)) is None:
                break
            if not all(self.pool.has(group_digest(digest(index), group)) for group in (first, *needing)):
                blocks = index
        return blocks

    def _resume_points(self, hit: Hit, length: int) -> list[range] | None:
        """Near the prompt's end, and where it has parted from earlier prompts.

        The windows of other points are evicted before all else, so a long prompt does not flush the cache with them.
        If no group keeps every token, nothing shows where prompts part, so all points count.
        """
        if not (self._windowed and self._full):
            return None
        parted = (blocks * self._block_size for blocks in (hit.blocks, hit.matched))
        return [range(length - QUESTION_TOKENS, length), *(range(position, position) for position in parted)]
