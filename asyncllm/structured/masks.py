"""Sets of tokens as bits, and the guides that need no grammar."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import numpy.typing as npt

from asyncllm.structured.guide import Guide
from asyncllm.text.tokenizer import Tokenizer, check_text

_TOKEN_BYTES = array("i").itemsize


def bitmask(tokens: Iterable[int], vocab_size: int) -> npt.NDArray[np.int32]:
    """Token `t` is bit `t % 32` of word `t // 32`."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class BadWords:
    """As in vLLM, a word's last token is banned whenever the answer ends with its others.

    Runs of tokens are kept as bytes, which take a tenth of the memory and are compared in one call.
    """

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.longest = _TOKEN_BYTES  # of the runs
        self._banned_after: dict[bytes, set[tuple[bytes, int]]] = {}  # each run and what it bans, by its last token
        for word in words:
            for tokens in _tokenizations(check_text("bad_words", word).lstrip(), tokenizer):
                if tokens and tokens[-1] < vocab_size:
                    run = array("i", tokens[:-1]).tobytes()
                    self._banned_after.setdefault(run[-_TOKEN_BYTES:], set()).add((run, tokens[-1]))
                    self.longest = max(self.longest, len(run))

    def allowed_after(self, recent: bytes) -> npt.NDArray[np.int32]:
        banned = [token for run, token in self._banned_after.get(recent[-_TOKEN_BYTES:], ()) if recent.endswith(run)]
        return self._anywhere & ~bitmask(banned, self.vocab_size) if banned else self._anywhere

    @cached_property
    def _anywhere(self) -> npt.NDArray[np.int32]:
        """Made at first use, so that a request holds no mask while it waits."""
        padding = range(self.vocab_size, -(-self.vocab_size // 32) * 32)  # its bits would pass for tokens that are left
        return ~bitmask([*(token for _, token in self._banned_after.get(b"", ())), *padding], self.vocab_size)


def _tokenizations(word: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Some tokenizers put a space before any text, so the word also comes behind a line break, which is cut off."""
    for text in (word, " " + word):
        yield tokenizer.encode(text, add_special_tokens=False)
    line_break, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", "\n" + word))
    if tokens[: len(line_break)] == line_break:
        yield tokens[len(line_break) :]


class BadWordsGuide:
    def __init__(self, words: BadWords, inner: Guide | None) -> None:
        """It allows only what `inner` allows too."""
        self._words = words
        self._inner = inner
        self._recent = b""

    @property
    def is_late(self) -> bool:
        return self._inner is not None and self._inner.is_late

    @property
    def is_stalled(self) -> bool:
        return self._inner is not None and self._inner.is_stalled

    def ask(self, generated: Sequence[int]) -> None:
        self._recent = (self._recent + array("i", generated).tobytes())[-self._words.longest :]
        if self._inner:
            self._inner.ask(generated)

    def allowed(self, deadline: float) -> npt.NDArray[np.int32] | None:
        mask = self._words.allowed_after(self._recent)
        if self._inner is None:
            return mask
        inner = self._inner.allowed(deadline)
        return None if inner is None else mask & inner

    def close(self) -> None:
        if self._inner:
            self._inner.close()
