"""The forms that a prompt takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from asyncllm.types.lora_request import Adapter
from asyncllm.types.sampling_params import invalid


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # not tokenized, only repeated in the outputs
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


class Prompt(NamedTuple):
    """A prompt that has been tokenized and checked."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    adapter: Adapter | None = None
    second_text_tokens: int = 0  # in an encoder's pair of texts: this many last tokens have the token type 1

    @property
    def adapter_digest(self) -> bytes | None:
        return self.adapter.digest if self.adapter else None


def prompt_fields(prompt: object) -> Mapping[str, Any]:
    """Any form of prompt, as the fields of a `TextPrompt` or a `TokensPrompt`."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise invalid("prompt", "a string, a TextPrompt or a TokensPrompt", prompt)
    for key, value in prompt.items():
        if value is not None and key not in TokensPrompt.__annotations__:
            raise invalid("prompt", "a dict of prompt, prompt_token_ids and cache_salt only", key)
    return prompt


def pair_texts(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[tuple[str, str]]:
    """One query goes with every document. Several go with as many documents, in order."""
    queries, documents = ([side] if isinstance(side, str) else list(side) for side in (queries, documents))
    if len(queries) not in (1, len(documents)):
        raise invalid("queries", f"one text, or as many as the {len(documents)} documents", len(queries))
    return list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))
