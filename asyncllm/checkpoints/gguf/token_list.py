"""The tokens that a GGUF file lists, with their types and roles, checked so that the `tokenizers` library is safe."""

from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

from asyncllm.types.errors import TokenizerError

T = TypeVar("T")

PREFIX = "tokenizer.ggml."

# What `transformers` and chat templates call each role, and what the file calls it.
_ROLES = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # the format spells it so
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class TokenList:
    """Padding is left out of `ids` and `added`, so no text becomes such a token, and such a token has no text."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.texts = self.array("tokens", str)
        self.types = self.per_token("token_type", int, TokenType.NORMAL.value)
        if unknown := set(self.types) - set(TokenType):
            raise malformed("token_type", f"has the unknown type {min(unknown)}")

        normal = TokenType.NORMAL.value
        others = [index for index, kind in enumerate(self.types) if kind != normal]
        padding = set(filter(self._is_padding, others))
        self.ids = {text: index for index, text in enumerate(self.texts) if text and index not in padding}
        if len(self.ids) + len(padding) != len(self.texts):
            counts = Counter(text for index, text in enumerate(self.texts) if text and index not in padding)
            if repeated := next((text for text, count in counts.items() if count > 1), None):
                raise malformed("tokens", f"has {quoted(repeated)} twice")
        if not self.ids:
            raise malformed("tokens", "has no token")

        # The tokens that are looked for in a text before it is split into words, and whether each is special.
        self.added = {
            self.texts[index]: self.types[index] != TokenType.USER_DEFINED
            for index in others
            if index not in padding and self.types[index] != TokenType.BYTE
        }
        self.roles = {role: text for role, key in _ROLES.items() if (text := self.named(key))}

    def value(self, key: str, kind: type[T], default: T) -> T:
        found = self._metadata.get(PREFIX + key, default)
        if type(found) is not kind:
            raise malformed(key, f"must be of type {kind.__name__}, not {type(found).__name__}")
        return found

    def array(self, key: str, kind: type[T], *also: type) -> list[T]:
        found = self._metadata.get(PREFIX + key)
        if found is None:
            raise malformed(key, "is missing")
        if not isinstance(found, list) or not set(map(type, found)) <= {kind, *also}:
            raise malformed(key, f"must be an array of {kind.__name__}")
        if kind is str and not is_unicode("".join(found)):
            raise malformed(key, "is not valid UTF-8")
        return found

    def per_token(self, key: str, kind: type[T], default: T, *also: type) -> list[T]:
        if PREFIX + key not in self._metadata:
            return [default] * len(self.texts)
        found = self.array(key, kind, *also)
        if len(found) != len(self.texts):
            raise malformed(key, f"has {len(found)} entries for {len(self.texts)} tokens")
        return found

    def named(self, key: str) -> str | None:
        """The token whose id is under `key`. None if the file names none, or names padding."""
        if PREFIX + key in self._metadata:
            index = self.value(key, int, 0)
        elif self._metadata.get(PREFIX + "model") == "llama" and key in _SENTENCEPIECE_IDS:
            return next((text for text in self.texts[_SENTENCEPIECE_IDS[key] :][:1] if text in self.added), None)
        else:
            return None
        if index in (-1, 2**32 - 1):  # older converters wrote -1 for none, as an unsigned number
            return None
        if not 0 <= index < len(self.texts):
            raise malformed(key, f"is {index}, but there are {len(self.texts)} tokens")
        return self.texts[index] if self.ids.get(self.texts[index]) == index else None

    def _is_padding(self, index: int) -> bool:
        """Converters fill the list up to the embedding's size. Older ones gave that filling any type."""
        return self.types[index] == TokenType.UNUSED or self.texts[index] in ("", f"[PAD{index}]")


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def quoted(text: object) -> str:
    """On one line, and short, whatever the file holds."""
    return f"{text!r:.60}"


def malformed(key: str, fault: str) -> TokenizerError:
    return TokenizerError(f"The GGUF file's {PREFIX}{key} {fault}", "name the model's tokenizer")
