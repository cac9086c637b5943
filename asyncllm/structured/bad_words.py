"""The guide for `bad_words`, which keeps an answer from containing any of a list of words.

Its masks come from a table look-up, so they are computed in the engine's own process and are never late. If the request
also has a grammar, this guide wraps the grammar's, and the two masks are intersected.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import numpy.typing as npt

from asyncllm.structured.guide import Forecaster, Guide
from asyncllm.text.tokenizer import Tokenizer, check_text

_TOKEN_BYTES = array("i").itemsize


def bitmask(tokens: Iterable[int], vocab_size: int) -> npt.NDArray[np.int32]:
    """A mask with the bits of `tokens` set. Token `t` is bit `t % 32` of word `t // 32`."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class BadWords:
    """A request's table of bad words, which all of its answers share.

    As in vLLM, a word's last token is banned whenever the answer ends with the word's other tokens: its prefix.
    Prefixes are packed into bytes, which take a tenth of a list's memory and are compared with one `endswith`.
    """

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.max_prefix_bytes = _TOKEN_BYTES
        # Pairs of a prefix and the token that it bans, by the prefix's last token. One-token words are under b"".
        self._banned_after: dict[bytes, set[tuple[bytes, int]]] = {}
        for word in words:
            for tokens in _tokenizations(check_text("bad_words", word).lstrip(), tokenizer):
                if tokens and tokens[-1] < vocab_size:
                    prefix = array("i", tokens[:-1]).tobytes()
                    self._banned_after.setdefault(prefix[-_TOKEN_BYTES:], set()).add((prefix, tokens[-1]))
                    self.max_prefix_bytes = max(self.max_prefix_bytes, len(prefix))

    def allowed_after(self, recent: bytes) -> npt.NDArray[np.int32]:
        """`recent` is the answer's last tokens, packed as the prefixes are."""
        candidates = self._banned_after.get(recent[-_TOKEN_BYTES:], ())
        banned = [token for prefix, token in candidates if recent.endswith(prefix)]
        return self._base_mask & ~bitmask(banned, self.vocab_size) if banned else self._base_mask

    @cached_property
    def _base_mask(self) -> npt.NDArray[np.int32]:
        """All tokens but the one-token words. It is made on first use, so that a waiting request holds no mask."""
        # The bits past the vocabulary are cleared too, or the sampler would take them for tokens that are allowed.
        padding = range(self.vocab_size, -(-self.vocab_size // 32) * 32)
        return ~bitmask([*(token for _, token in self._banned_after.get(b"", ())), *padding], self.vocab_size)


def _tokenizations(word: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The word's tokens with and without a space before it."""
    for text in (word, " " + word):
        yield tokenizer.encode(text, add_special_tokens=False)
    yield tokenizer.encode_unspaced(word)


class BadWordsGuide:
    def __init__(self, words: BadWords, inner: Guide | None) -> None:
        """`inner` is the guide for the request's grammar, if it has one. A token must be allowed by both."""
        self._words = words
        self._inner = inner
        self._recent = b""
        self._draft: Sequence[int] = ()

    @property
    def is_late(self) -> bool:
        return self._inner is not None and self._inner.is_late

    @property
    def is_stalled(self) -> bool:
        return self._inner is not None and self._inner.is_stalled

    @property
    def forecaster(self) -> Forecaster | None:
        return self._inner.forecaster if self._inner else None

    def room_for_drafts(self, most: int) -> int:
        return self._inner.room_for_drafts(most) if self._inner else most

    def ask(self, generated: Sequence[int]) -> None:
        self._recent, self._draft = self._recent_after(generated), ()
        if self._inner:
            self._inner.ask(generated)

    def ask_draft(self, draft: Sequence[int]) -> None:
        self._draft = draft
        if self._inner:
            self._inner.ask_draft(draft)

    def allowed(self, deadline: float) -> list[npt.NDArray[np.int32]]:
        draft = self._draft
        masks = (self._words.allowed_after(self._recent_after(draft[:end])) for end in range(len(draft) + 1))
        if self._inner is None:
            return list(masks)
        return [inner & mask for inner, mask in zip(self._inner.allowed(deadline), masks, strict=False)]

    def close(self) -> None:
        if self._inner:
            self._inner.close()

    def _recent_after(self, tokens: Sequence[int]) -> bytes:
        return (self._recent + array("i", tokens).tobytes())[-self._words.max_prefix_bytes :]
