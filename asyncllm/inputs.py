"""The forms that a prompt takes, and the checks of a request against the model that will run it."""

from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import anyio.to_thread

from asyncllm.chat.prompt import render_prompt
from asyncllm.errors import VLLMValidationError
from asyncllm.kvcache.identity import scoped_salt
from asyncllm.lora.request import Adapter
from asyncllm.sampling_params import MAX_COUNT, SamplingParams, check_integer, check_token_ids, invalid
from asyncllm.text.tokenizer import LONG_TEXT, Tokenizer, check_text
from asyncllm.tools.dialect import Dialect

MAX_PROMPT_COPIES = 2**24  # in tokens: each of a request's `n` answers keeps the prompt
LONG_IDS = 2**14  # from this many on, checking them takes about a millisecond
MAX_CHARACTERS = 2**22  # of a text that need not fit the context: tokenizing it takes seconds
CHARACTERS_A_TOKEN = 5  # prose has fewer
ALWAYS_READ = 2**17  # characters: so that an error can usually say how many tokens there are

_ENCODE_OPTIONS = {"add_special_tokens", "truncation", "max_length", "truncation_side"}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only reported back
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


class Prompt(NamedTuple):
    """A prompt that the model can run."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    adapter: Adapter | None = None

    @property
    def kv_salt(self) -> str | None:
        """All that sets its KV apart, besides the tokens."""
        return scoped_salt(self.cache_salt, self.adapter.digest if self.adapter else None)


@dataclass(frozen=True)
class InputChecker:
    """Turns what a caller gave into the engine's own checked copies, or raises `VLLMValidationError`."""

    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    max_logprobs: int  # -1 for no limit
    eos_token_ids: Collection[int] = ()
    kv_capacity: int = MAX_COUNT  # in tokens

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.tokenizer)

    async def prompt(self, prompt: PromptType, tokenization_kwargs: Mapping[str, Any] | None = None) -> Prompt:
        """A long one is checked and tokenized off the loop. `tokenization_kwargs` are those of `Tokenizer.encode`."""
        fields = prompt_fields(prompt)
        check = partial(self._check_prompt, fields, tokenization_kwargs or {})
        return await anyio.to_thread.run_sync(check) if any(map(_is_long, fields.values())) else check()

    def _check_prompt(self, fields: Mapping[str, Any], tokenization_kwargs: Mapping[str, Any]) -> Prompt:
        text, salt, ids = fields.get("prompt"), fields.get("cache_salt"), fields.get("prompt_token_ids")
        if salt is not None and not check_text("cache_salt", salt):
            raise invalid("cache_salt", "a string that is not empty", salt)
        if text is not None or ids is None:
            check_text("prompt", text)
        options = _encode_options(tokenization_kwargs)
        if ids is None:
            ids = self._encode(fields["prompt"], options)
        elif options.get("truncation") and (keep := options.get("max_length")):
            ids = check_token_ids("prompt", ids)
            ids = ids[-keep:] if options.get("truncation_side") == "left" else ids[:keep]
        if isinstance(ids, Sized) and len(ids) >= self.max_model_len:
            raise self._too_long(f"{len(ids)} tokens")
        ids = check_token_ids("prompt", ids, self.vocab_size)
        if not ids:
            raise VLLMValidationError("prompt is empty: it needs at least 1 token", parameter="prompt")
        return Prompt(text, ids, salt)

    async def chat(self, messages: Sequence[Any], dialect: Dialect | None = None, /, **options: Any) -> list[int]:
        """A chat's token ids, rendered off the loop. `options` are those of `render_prompt` and of the tokenizer."""
        given = {name: options.pop(name, None) for name in _ENCODE_OPTIONS}
        encode_options = {"add_special_tokens": False} | _encode_options(given)
        if encode_options.get("truncation") and "max_length" not in encode_options:
            raise invalid("max_length", "given with truncation", None)
        render = partial(render_prompt, dialect or self.dialect, messages, **options)
        return await anyio.to_thread.run_sync(lambda: self._encode(render(), encode_options))

    def params(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """A copy whose `max_tokens` is set, and cut to what the context and the KV pool have room for."""
        if not isinstance(params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            check_token_ids(name, list(getattr(params, name) or ()), self.vocab_size)
        self._check_drawable(params)
        most = self.vocab_size if self.max_logprobs == -1 else min(self.max_logprobs, self.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name)
            if count is not None and (self.vocab_size if count == -1 else count) > most:
                raise invalid(name, f"from 0 to {most} (the engine's max_logprobs)", count)
        room = self.max_model_len - prompt_length
        if params.min_tokens > room:
            rule = f"at most {room}: the prompt takes {prompt_length} of the context's {self.max_model_len} tokens"
            raise invalid("min_tokens", rule, params.min_tokens)
        params.max_tokens = min(params.max_tokens or room, room, self._room_in_pool(params, prompt_length))
        return params

    def _room_in_pool(self, params: SamplingParams, prompt_length: int) -> int:
        """An answer that is cut to this can always end."""
        if params.n * prompt_length > MAX_PROMPT_COPIES:
            rule = f"at most {MAX_PROMPT_COPIES // prompt_length} for {prompt_length} prompt tokens"
            raise invalid("n", rule, params.n)
        room = self.kv_capacity - prompt_length + 1  # the last token needs no KV
        if room < max(params.min_tokens, 1):
            name, extra = ("prompt", "") if room < 1 else ("min_tokens", f" and min_tokens is {params.min_tokens}")
            raise VLLMValidationError(
                f"prompt has {prompt_length} tokens{extra}, but the whole KV cache holds {self.kv_capacity}: "
                "send fewer, or raise kv_cache_memory_bytes",
                parameter=name,
            )
        return room

    def _check_drawable(self, params: SamplingParams) -> None:
        if params.min_tokens:
            banned = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.eos_token_ids)}
            if banned.issuperset(params.allowed_token_ids or range(self.vocab_size)):
                raise invalid("min_tokens", "0 when every token that is allowed ends the answer", params.min_tokens)

    def _encode(self, text: str, options: dict[str, Any]) -> list[int]:
        # A text that can't fit is refused before most of it is read.
        most = MAX_CHARACTERS if options.get("truncation") else ALWAYS_READ
        most = max(most, CHARACTERS_A_TOKEN * self.max_model_len)
        if len(text) > most and self.tokenizer.has_more_tokens(text, self.max_model_len):
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, **options)

    def _too_long(self, size: str) -> VLLMValidationError:
        return VLLMValidationError(
            f"prompt has {size}, but this model's maximum context length is {self.max_model_len} tokens, "
            "and the answer needs at least 1 of them",
            parameter="prompt",
        )


def _is_long(field: object) -> bool:
    return isinstance(field, Sized) and len(field) >= (LONG_TEXT if isinstance(field, str) else LONG_IDS)


def prompt_fields(prompt: object) -> Mapping[str, Any]:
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


def _encode_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
    if unknown := options.keys() - _ENCODE_OPTIONS:
        raise invalid("tokenization_kwargs", f"made of {', '.join(sorted(_ENCODE_OPTIONS))}", unknown)
    if not isinstance(options.get("add_special_tokens", False), bool):
        raise invalid("add_special_tokens", "True or False", options["add_special_tokens"])
    if options.get("truncation_side", "left") not in ("left", "right"):
        raise invalid("truncation_side", "left or right", options["truncation_side"])
    if "max_length" in options:
        options["max_length"] = check_integer("max_length", options["max_length"], 1)
    return options
