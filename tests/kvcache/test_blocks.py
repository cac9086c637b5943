import hashlib
import struct

import pytest

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.identity import DigestChain, root_digest


def cache(pool, *digests):
    blocks = pool.take(len(digests))
    for block, digest in zip(blocks, digests, strict=True):
        pool.publish(block, digest)
    pool.release(blocks)
    return blocks


def test_freed_blocks_are_reused_before_untouched_ones():
    pool = BlockPool(1000)
    for _ in range(50):
        pool.release(pool.take(3))
    assert pool.touched == 3


def test_nothing_is_evicted_while_a_block_is_free():
    pool = BlockPool(4)
    kept = cache(pool, b"a", b"b")
    pool.take(2)
    assert pool.find([b"a", b"b"]) == kept


def test_the_least_recently_used_goes_first_and_a_tail_before_its_head():
    pool = BlockPool(4)
    first, second = cache(pool, b"a", b"ab"), cache(pool, b"x", b"xy")
    pool.release(pool.take(0, first))
    pool.take(1)
    assert (pool.find([b"a", b"ab"]), pool.find([b"x", b"xy"])) == (first, second[:1])


def test_cached_blocks_that_are_to_be_shared_do_not_count_as_room():
    pool = BlockPool(3)
    shared = cache(pool, b"a", b"b")
    assert pool.take(2, shared) is None
    assert pool.held == 0
    assert pool.take(1, shared) == [*shared, 2]


def test_a_prefix_computed_twice_is_kept_once_and_outlives_its_tail():
    pool = BlockPool(3)
    one, two = pool.take(1), pool.take(2)
    for block, digest in zip(one + two, [b"a", b"a", b"ab"], strict=True):
        pool.publish(block, digest)
    pool.release(one)
    pool.release(two)
    pool.take(1)
    assert pool.find([b"a", b"ab"]) == [one[0], two[1]]
    pool.take(1)
    assert pool.find([b"a", b"ab"]) == one


@pytest.mark.parametrize("marks", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_block_that_is_computed_twice_is_expendable_only_if_both_copies_are(marks, overlap):
    pool = BlockPool(3)
    cache(pool, b"old")
    copies = pool.take(2)
    for block, is_expendable in zip(copies, marks, strict=True):
        pool.publish(block, b"twice", is_expendable=is_expendable)
        pool.release([] if overlap else [block])
    pool.release(copies[::-1] if overlap else [])
    pool.take(2)
    assert (pool.has(b"old"), pool.has(b"twice")) == (all(marks), not all(marks))


def test_a_digest_is_sha256_over_canonical_bytes():
    """Stored chunks are keyed by these, so a change here empties every user's store."""
    first = hashlib.sha256(hashlib.sha256(b"unsalted").digest() + struct.pack("<2I", 7, 70_000)).digest()
    second = hashlib.sha256(first + struct.pack("<2I", 0, 1)).digest()
    chain = DigestChain(root_digest(None), [7, 70_000, 0, 1, 9], 2)
    assert (chain[1], chain[0]) == (second, first)
    with pytest.raises(IndexError):
        chain[2]


def test_no_salt_can_pass_for_another_or_for_none():
    salts = [None, "", "unsalted", "None", "a", "a ", "é"]
    assert len({root_digest(salt) for salt in salts}) == len(salts)
