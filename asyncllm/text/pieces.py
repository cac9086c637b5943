"""Tokenizes a long text in overlapping pieces, and gives the same ids as tokenizing it whole would.

The `tokenizers` library needs over a hundred bytes of memory for each byte of text, so a few whole prompts at once
could take gigabytes.

Cutting a text changes only the tokens near the cut. So each piece starts well before the end of the previous one, at
one of its token boundaries, and the output switches to the new piece in the middle of their overlap. The two pieces
must agree there token for token. If they don't, the earlier piece is doubled in length, and a later cut is tried.
"""

import threading
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers

from asyncllm.types.errors import VLLMValidationError

OVERLAP = 2**10  # characters
PIECES_AT_ONCE = 2


class _Piece(NamedTuple):
    start: int
    end: int
    ids: list[int]
    # These two map the text offset at which a token begins to that token's index in `ids`.
    head: dict[int, int]  # for the piece's first OVERLAP characters
    tail: dict[int, int]  # for its last OVERLAP characters
    word_starts: list[int]  # the offsets in `tail` at which the pre-tokenizer starts a word


class PieceEncoder:
    """Thread-safe. It makes only the library's batch calls, because only those release the GIL."""

    def __init__(self, backend: tokenizers.Tokenizer, piece_length: int = 2**15, max_piece_length: int = 2**18) -> None:
        """Lengths are in characters. A text is refused if a piece reaches `max_piece_length` with no safe cut."""
        self._backend, self._piece_length, self._max_piece_length = backend, piece_length, max_piece_length
        self._semaphore = threading.BoundedSemaphore(PIECES_AT_ONCE)

    def encode(self, text: str) -> Iterator[list[int]]:
        """Yields the text's ids, one list for each piece, without special tokens such as BOS."""
        if len(text) <= self._piece_length:
            with self._semaphore:
                ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            yield ids
            return
        piece, first = self._piece(text, 0, self._piece_length), 0
        while piece.end < len(text):
            if joint := self._join(text, piece):
                end, following, start = joint
                yield piece.ids[first:end]
                piece, first = following, start
            elif piece.end - piece.start < self._max_piece_length:
                piece = self._piece(text, piece.start, 2 * (piece.end - piece.start))
            else:
                span = f"the {self._max_piece_length} characters from {piece.start} on"
                message = f"prompt can't be tokenized: {span} have no place to cut between words"
                raise VLLMValidationError(message, parameter="prompt")
        yield piece.ids[first:]

    def _join(self, text: str, piece: _Piece) -> tuple[int, _Piece, int] | None:
        """Tokenize the piece that follows `piece`, and find the token at which the output can switch to it.

        Returns that token's index in `piece`, the new piece, and the token's index there. None if no cut is safe.
        """
        middle = range(piece.end - 3 * OVERLAP // 4, piece.end - OVERLAP // 4)
        # If the piece ends in a run of white space or of accents, text past its end can change how the whole run is
        # split or ordered. Both pieces could then agree and still be wrong.
        end = unicodedata.normalize("NFKD", text[middle.stop : piece.end])
        if all(one.isspace() or unicodedata.combining(one) for one in end):
            return None
        # Prefer to start at a word, because tokenizers that group digits count them from the start of the word.
        starts = [place for place in (*piece.word_starts, *piece.tail) if place < middle.start - OVERLAP // 8]
        places = [place for place in piece.tail if place in middle]
        if not starts or len(places) < 2:
            return None
        following = self._piece(text, starts[0], self._piece_length)
        if places != [place for place in following.head if place in middle]:
            return None
        ours, theirs = (slice(index[places[0]], index[places[-1]]) for index in (piece.tail, following.head))
        return (ours.start, following, theirs.start) if piece.ids[ours] == following.ids[theirs] else None

    def _piece(self, text: str, start: int, length: int) -> _Piece:
        end = min(start + length, len(text))
        with self._semaphore:
            encoding = self._backend.encode_batch([text[start:end]], add_special_tokens=False)[0]
            indexes, word_of = range(len(encoding)), encoding.token_to_word
            head = _token_starts(encoding, start, indexes, range(start, start + OVERLAP))
            tail = _token_starts(encoding, start, indexes[::-1], range(end - OVERLAP, end + 1))
            words = [place for place, index in tail.items() if index == 0 or word_of(index) != word_of(index - 1)]
            return _Piece(start, end, encoding.ids, head, tail, words)


def _token_starts(encoding: tokenizers.Encoding, start: int, indexes: range, places: range) -> dict[int, int]:
    """Maps text offsets to token indexes. It stops at the first of `indexes` whose token begins outside `places`."""
    found: dict[int, int] = {}
    for index in indexes:
        span = encoding.token_to_chars(index)
        if span is None or (place := start + span[0]) not in places:
            break
        found[place] = min(index, found.get(place, index))  # a character may take several tokens
    return dict(sorted(found.items()))
