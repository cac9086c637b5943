"""Sets of tokens as bits, and the guides that need no grammar."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from asyncllm.engine.plan import Guide
from asyncllm.text.tokenizer import Tokenizer, check_text


def bitmask(tokens: Iterable[int], vocab_size: int) -> npt.NDArray[np.int32]:
    """Token `t` is bit `t % 32` of word `t // 32`."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class BadWords:
    """As in vLLM, a word's last token is banned whenever the answer ends with its others."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.banned_after: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            word = check_text("bad_words", word).lstrip()
            for text in (word, " " + word):
                tokens = tokenizer.encode(text, add_special_tokens=False)
                if tokens and tokens[-1] < vocab_size:
                    self.banned_after.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        self.anywhere = ~bitmask(self.banned_after.pop((), ()), vocab_size)
        self.lengths = sorted({len(start) for start in self.banned_after})


class BadWordsGuide:
    def __init__(self, words: BadWords, inner: Guide | None) -> None:
        """It allows only what `inner` allows too."""
        self._words = words
        self._inner = inner
        self._recent: tuple[int, ...] = ()

    def allowed(self, generated: Sequence[int]) -> npt.NDArray[np.int32]:
        words = self._words
        self._recent = recent = (*self._recent, *generated)[-max(words.lengths, default=1) :]
        mask = words.anywhere
        if banned := [token for length in words.lengths for token in words.banned_after.get(recent[-length:], ())]:
            mask = mask & ~bitmask(banned, words.vocab_size)
        return mask & self._inner.allowed(generated) if self._inner else mask
