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

from asyncllm.types.errors import VLLMValidationError

PIECE = 2**15  # characters
OVERLAP = 2**10
LONGEST_PIECE = 2**18  # a piece grows while the next can't take over from it
PIECES_AT_ONCE = 2


class _Piece(NamedTuple):
    start: int
    end: int
    ids: list[int]
    head: dict[int, int]  # for each place in the text near its start where a token begins, that token's index
    tail: dict[int, int]  # likewise near its end
    last_words: list[int]  # the places in `tail` where the pre-tokenizer cuts


class PieceEncoder:
    """For any number of threads. It makes only the library's batch calls, as those alone release the GIL."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._turns = threading.BoundedSemaphore(PIECES_AT_ONCE)

    def encode(self, text: str) -> Iterator[list[int]]:
        """Consecutive runs of the text's ids, without the special tokens that go around them."""
        if len(text) <= PIECE:
            with self._turns:
                ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            yield ids
            return
        piece, first = self._piece(text, 0, PIECE), 0
        while piece.end < len(text):
            if joint := self._join(text, piece):
                end, following, start = joint
                yield piece.ids[first:end]
                piece, first = following, start
            elif piece.end - piece.start < LONGEST_PIECE:
                piece = self._piece(text, piece.start, 2 * (piece.end - piece.start))
            else:
                problem = f"the {LONGEST_PIECE} characters from {piece.start} on have no place to cut between words"
                raise VLLMValidationError(f"prompt can't be tokenized: {problem}", parameter="prompt")
        yield piece.ids[first:]

    def _join(self, text: str, piece: _Piece) -> tuple[int, _Piece, int] | None:
        """The token where the next piece takes over, as (its index in `piece`, the next piece, its index there)."""
        middle = range(piece.end - 3 * OVERLAP // 4, piece.end - OVERLAP // 4)
        # How white space is split, and how accents are ordered, can depend on what comes after any amount of them.
        end = unicodedata.normalize("NFKD", text[middle.stop : piece.end])
        if all(one.isspace() or unicodedata.combining(one) for one in end):
            return None
        # Digits are grouped from the start of their word, so that is the better place to start.
        starts = [place for place in (*piece.last_words, *piece.tail) if place < middle.start - OVERLAP // 8]
        places = [place for place in piece.tail if place in middle]
        if not starts or len(places) < 2:
            return None
        following = self._piece(text, starts[0], PIECE)
        if places != [place for place in following.head if place in middle]:
            return None
        ours, theirs = (slice(index[places[0]], index[places[-1]]) for index in (piece.tail, following.head))
        return (ours.start, following, theirs.start) if piece.ids[ours] == following.ids[theirs] else None

    def _piece(self, text: str, start: int, length: int) -> _Piece:
        end = min(start + length, len(text))
        with self._turns:
            encoding = self._backend.encode_batch([text[start:end]], add_special_tokens=False)[0]
            indexes, word_of = range(len(encoding)), encoding.token_to_word
            head = _beginnings(encoding, start, indexes, range(start, start + OVERLAP))
            tail = _beginnings(encoding, start, indexes[::-1], range(end - OVERLAP, end + 1))
            words = [place for place, index in tail.items() if index == 0 or word_of(index) != word_of(index - 1)]
            return _Piece(start, end, encoding.ids, head, tail, words)


def _beginnings(encoding: tokenizers.Encoding, start: int, indexes: range, places: range) -> dict[int, int]:
    """Goes through `indexes` for as long as their tokens begin in `places`."""
    found: dict[int, int] = {}
    for index in indexes:
        span = encoding.token_to_chars(index)
        if span is None or (place := start + span[0]) not in places:
            break
        found[place] = min(index, found.get(place, index))  # a character may take several tokens
    return dict(sorted(found.items()))
