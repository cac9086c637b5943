"""Tokenizes a long text in overlapping pieces, to the ids that it has as a whole.

The library needs over a hundred bytes for each byte of text, so a few whole texts at once would take gigabytes.

A piece's tokens are right except near its two ends. Each piece therefore starts at a token of the one before, well
before that one's end, and takes over in the middle of their overlap, where the two must agree token for token.
"""

import threading
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

from asyncllm.errors import VLLMValidationError

PIECE = 2**15  # characters
OVERLAP = 2**10
LONGEST_PIECE = 2**18  # a piece grows while the next can't take over from it
PIECES_AT_ONCE = 2

_turns = threading.BoundedSemaphore(PIECES_AT_ONCE)


class _Piece(NamedTuple):
    start: int
    end: int
    ids: list[int]
    head: dict[int, int]  # for each place in the text near its start where a token begins, that token's index
    tail: dict[int, int]  # likewise near its end
    last_words: list[int]  # the places in `tail` where the pre-tokenizer cuts


def encode_in_pieces(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Consecutive runs of the text's ids, without the special tokens that go around them."""
    piece, first = _encode(backend, text, 0, PIECE), 0
    while piece.end < len(text):
        if joint := _join(backend, text, piece):
            end, following, start = joint
            yield piece.ids[first:end]
            piece, first = following, start
        elif piece.end - piece.start < LONGEST_PIECE:
            piece = _encode(backend, text, piece.start, 2 * (piece.end - piece.start))
        else:
            problem = f"from character {piece.start} on, {LONGEST_PIECE} characters have no place to cut between words"
            raise VLLMValidationError(f"prompt can't be tokenized: {problem}", parameter="prompt")
    yield piece.ids[first:]


def _join(backend: tokenizers.Tokenizer, text: str, piece: _Piece) -> tuple[int, _Piece, int] | None:
    """The next piece, between the index in `piece` and the index in itself of the token where it takes over."""
    middle = range(piece.end - 3 * OVERLAP // 4, piece.end - OVERLAP // 4)
    # How white space is split, and how accents are ordered, can depend on what comes after any amount of them.
    if all(one.isspace() or unicodedata.combining(one) for one in text[middle.stop : piece.end]):
        return None
    # Digits are grouped from the start of their word, so that is the better place to start.
    starts = [place for place in (*piece.last_words, *piece.tail) if place < middle.start - OVERLAP // 8]
    places = [place for place in piece.tail if place in middle]
    if not starts or len(places) < 2:
        return None
    following = _encode(backend, text, starts[0], PIECE)
    if places != [place for place in following.head if place in middle]:
        return None
    ours, theirs = (slice(index[places[0]], index[places[-1]]) for index in (piece.tail, following.head))
    return (ours.start, following, theirs.start) if piece.ids[ours] == following.ids[theirs] else None


def _encode(backend: tokenizers.Tokenizer, text: str, start: int, length: int) -> _Piece:
    end = min(start + length, len(text))
    with _turns:
        # Only the batch calls release the GIL.
        encoding = backend.encode_batch([text[start:end]], add_special_tokens=False)[0]

        def beginnings(indexes: range, places: range) -> dict[int, int]:
            found: dict[int, int] = {}
            for index in indexes:
                if (place := start + encoding.token_to_chars(index)[0]) not in places:
                    break
                found[place] = min(index, found.get(place, index))  # a character may take several tokens
            return dict(sorted(found.items()))

        head = beginnings(range(len(encoding)), range(start, start + OVERLAP))
        tail = beginnings(range(len(encoding))[::-1], range(end - OVERLAP, end + 1))
        word_of = encoding.token_to_word
        words = [place for place, index in tail.items() if index == 0 or word_of(index) != word_of(index - 1)]
        return _Piece(start, end, encoding.ids, head, tail, words)
