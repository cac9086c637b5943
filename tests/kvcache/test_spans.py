import itertools
import random

import pytest

from asyncllm.kvcache.identity import DigestChain, root_digest
from asyncllm.kvcache.spans import SpanGrid, outermost

GRID = SpanGrid(256, 16)


def in_blocks(spans):
    return [(span.start // 16, span.stop // 16) for span in spans]


def test_thirteen_blocks_are_three_tails_and_two_more_blocks_two_more():
    first = GRID.fill_gaps(256, 256 + 13 * 16, [])
    assert in_blocks(first) == [(16, 24), (24, 28), (28, 29)]
    assert in_blocks(GRID.fill_gaps(256, 256 + 15 * 16, first)) == [(29, 30), (30, 31)]


@pytest.mark.parametrize("chunk_blocks", [2, 3, 5, 16, 17])
def test_gaps_are_filled_exactly_with_tails_that_a_reader_asks_for(chunk_blocks):
    grid, rng = SpanGrid(4 * chunk_blocks, 4), random.Random(0)
    boundaries = range(grid.chunk_size, 2 * grid.chunk_size, 4)
    for start, stop in itertools.combinations(boundaries, 2):
        asked = grid.tails(start, stop)
        held = rng.sample(asked, rng.randint(0, min(len(asked), 3)))
        added = grid.fill_gaps(start, stop, held)
        assert set(added) <= set(asked)
        assert sorted(itertools.chain(*added)) == sorted(set(range(start, stop)).difference(*held))


def test_a_chunk_of_one_block_has_no_tails_and_a_contained_span_is_left_out():
    assert SpanGrid(16, 16).tails(16, 32) == []
    assert outermost([range(8, 12), range(4), range(8), range(8, 10)]) == [range(8), range(8, 12)]


def test_a_tails_digest_covers_its_place_and_every_token_up_to_its_end():
    def digest(tokens, span, salt=None):
        return DigestChain(root_digest(salt), tokens, 8).tail(span)

    tokens, span = list(range(14)), range(10, 12)
    changed = [digest([*tokens[:at], 99, *tokens[at + 1 :]], span) != digest(tokens, span) for at in range(14)]
    assert changed == [True] * 12 + [False] * 2
    assert len({digest(tokens, span), digest(tokens, range(8, 12)), digest(tokens, span, "salt")}) == 3
    with pytest.raises(IndexError):
        digest(tokens[:11], span)
