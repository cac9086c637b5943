"""Tokenizes a prompt's text, and refuses one that can't fit the context before most of it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import check_integer, invalid

MAX_CHARACTERS = 2**22  # of a text that need not fit the context: tokenizing it takes seconds
CHARACTERS_A_TOKEN = 5  # prose has fewer
ALWAYS_READ = 2**17  # characters: so that an error can usually say how many tokens there are

ENCODE_OPTIONS = {"add_special_tokens", "truncation", "max_length", "truncation_side"}


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    max_model_len: int

    def encode(self, text: str, options: dict[str, Any]) -> list[int]:
        """`options` come from `check_encode_options`."""
        most = MAX_CHARACTERS if options.get("truncation") else ALWAYS_READ
        most = max(most, CHARACTERS_A_TOKEN * self.max_model_len)
        if len(text) > most and self.tokenizer.has_more_tokens(text, self.max_model_len):
            raise self.too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, **options)

    def too_long(self, size: str) -> VLLMValidationError:
        return VLLMValidationError(
            f"prompt has {size}, but this model's maximum context length is {self.max_model_len} tokens, "
            "and the answer needs at least 1 of them",
            parameter="prompt",
        )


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
