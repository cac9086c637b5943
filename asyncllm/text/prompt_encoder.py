"""Tokenizes a request's prompt. One that is far too long for the context is refused without tokenizing all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncllm.text.pairs import BARE_PAIR, truncate_longest_first
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import PromptTooLongError
from asyncllm.types.sampling_params import MAX_COUNT, check_integer, invalid

# The limit for a text that need not fit the context, such as one to be truncated. This much takes seconds to tokenize.
MAX_CHARACTERS = 2**22
# Prose has fewer characters per token than this. So a longer text probably does not fit, and is counted first.
CHARACTERS_PER_TOKEN = 5
# A text of up to this many characters is always tokenized whole, so that an error can say how many tokens it has.
ALWAYS_TOKENIZED = 2**17

ENCODE_OPTIONS = {"add_special_tokens", "truncation", "max_length", "truncation_side"}


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    max_model_len: int
    answer_tokens: int = 1  # how many of those a prompt must leave free

    def encode(self, text: str, options: dict[str, Any]) -> list[int]:
        """`options` come from `check_encode_options`."""
        most = MAX_CHARACTERS if options.get("truncation") else ALWAYS_TOKENIZED
        most = max(most, CHARACTERS_PER_TOKEN * self.max_model_len)
        if len(text) > most and self.tokenizer.has_more_tokens(text, self.max_model_len):
            raise self.too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, **options)

    def encode_pair(self, query: str, document: str, options: dict[str, Any]) -> tuple[list[int], int]:
        """Returns the ids, and how many of the last ones have the token type 1. Truncation cuts the longer text."""
        template = self.tokenizer.pair_template if options.get("add_special_tokens", True) else BARE_PAIR
        first, second = (self._encode_whole(text, options) for text in (query, document))
        room = max(self._longest(options) - template.length, 0)
        return template.join(*truncate_longest_first(first, second, room, options.get("truncation_side", "right")))

    def encode_messages(self, system: str, texts: Mapping[str, str], options: dict[str, Any]) -> list[int]:
        """One or two texts, by their roles, in the chat template. Truncation cuts the texts, and not the template."""
        first, second, *_ = *(self._encode_whole(text, options) for text in texts.values()), []
        most, side = self._longest(options), options.get("truncation_side", "right")
        room = min(len(first) + len(second), most)
        while True:  # what the template adds is known only once it has been rendered
            messages = [{"role": "system", "content": system}] if system else []
            kept = truncate_longest_first(first, second, room, side)
            for (role, text), whole, part in zip(texts.items(), (first, second), kept, strict=False):
                messages.append({"role": role, "content": text if part == whole else self.tokenizer.decode(part)})
            ids: list[int] = self.tokenizer.apply_chat_template(messages)
            if len(ids) <= most or not room:
                return ids
            room = max(room - (len(ids) - most), 0)

    def _encode_whole(self, text: str, options: dict[str, Any]) -> list[int]:
        """A text that will be cut may be longer than the context."""
        whole = {"add_special_tokens": False, "truncation": options.get("truncation"), "max_length": MAX_COUNT}
        return self.encode(text, whole)

    def _longest(self, options: dict[str, Any]) -> int:
        return int(options.get("max_length", self.max_model_len)) if options.get("truncation") else MAX_COUNT

    def too_long(self, size: str) -> PromptTooLongError:
        message = f"prompt has {size}, but this model's maximum context length is {self.max_model_len} tokens"
        if self.answer_tokens:
            message += f", and the answer needs at least {self.answer_tokens} of them"
        return PromptTooLongError(message, parameter="prompt")


def check_encode_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
    if unknown := options.keys() - ENCODE_OPTIONS:
        raise invalid("tokenization_kwargs", f"made of {', '.join(sorted(ENCODE_OPTIONS))}", unknown)
    if not isinstance(options.get("add_special_tokens", False), bool):
        raise invalid("add_special_tokens", "True or False", options["add_special_tokens"])
    if options.get("truncation_side", "left") not in ("left", "right"):
        raise invalid("truncation_side", "left or right", options["truncation_side"])
    if "max_length" in options:
        options["max_length"] = check_integer("max_length", options["max_length"], 1)
    return options
