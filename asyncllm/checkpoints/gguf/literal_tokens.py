"""Decodes the added tokens of a byte-level vocabulary as the text that they are.

The `tokenizers` library reads an added "ü", which DeepSeek Coder has, as the byte 0xFC, and so decodes it to U+FFFD.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from asyncllm.text.tokenizer import Tokenizer

ALPHABET = frozenset(tokenizers.pre_tokenizers.ByteLevel.alphabet())  # one character for each byte


def looks_like_bytes(text: str) -> bool:
    return not text.isascii() and ALPHABET.issuperset(text)


class LiteralTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any], templates: Mapping[str, str]) -> None:
        super().__init__(backend, config, templates)
        self._literal = {index: token.content.encode() for index, token in backend.get_added_tokens_decoder().items()}

    def token_bytes(self, token: int) -> bytes:
        return self._literal.get(token) or super().token_bytes(token)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = map(int, token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        skipped = self.special_ids if skip_special_tokens else ()
        return b"".join(self.token_bytes(token) for token in ids if token not in skipped).decode(errors="replace")
