"""Checks a request against the model that will run it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import anyio.to_thread

from asyncllm.text.prompt_encoder import PromptEncoder, check_encode_options
from asyncllm.text.tokenizer import LONG_TEXT, check_text
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.inputs import Prompt, PromptType, prompt_fields
from asyncllm.types.sampling_params import MAX_COUNT, SamplingParams, check_token_ids, invalid

MAX_PROMPT_COPIES = 2**24  # in tokens: each of a request's `n` answers keeps the prompt
LONG_IDS = 2**14  # from this many on, checking them takes about a millisecond

# Given the tokenizer's options, it returns token ids and `Prompt.second_text_tokens`.
Encode = Callable[[dict[str, Any]], tuple[list[int], int]]


@dataclass(frozen=True)
class InputChecker:
    """Turns what a caller gave into the engine's own checked copies, or raises `VLLMValidationError`."""

    encoder: PromptEncoder
    vocab_size: int
    max_logprobs: int  # -1 for no limit
    eos_token_ids: Collection[int] = ()
    kv_capacity: int = MAX_COUNT  # in tokens
    max_new_tokens: int = MAX_COUNT  # in any one answer
    has_state: bool = False  # whether a recurrent state takes some of the pool, which `kv_capacity` leaves out

    def without_answer(self) -> Self:
        """For a request that only computes its prompt, which may then fill the whole context."""
        return replace(self, encoder=replace(self.encoder, answer_tokens=0))

    async def prompt(self, prompt: PromptType, tokenization_kwargs: Mapping[str, Any] | None = None) -> Prompt:
        """A long one is checked and tokenized off the loop. `tokenization_kwargs` are those of `Tokenizer.encode`."""
        fields = prompt_fields(prompt)
        check = partial(self._check_prompt, fields, tokenization_kwargs or {})
        return await anyio.to_thread.run_sync(check) if any(map(_is_long, fields.values())) else check()

    async def framed(
        self, encode: Encode, texts: Iterable[str], salt: str | None, tokenization_kwargs: Mapping[str, Any] | None
    ) -> Prompt:
        """The same for texts that `encode` puts in a frame: a pair's special tokens, or a chat template."""

        def check() -> Prompt:
            ids, second_text_tokens = encode(check_encode_options(tokenization_kwargs or {}))
            prompt = self._check_prompt({"prompt_token_ids": ids, "cache_salt": salt}, {})
            return prompt._replace(second_text_tokens=second_text_tokens)

        return await anyio.to_thread.run_sync(check) if any(map(_is_long, texts)) else check()

    def _check_prompt(self, fields: Mapping[str, Any], tokenization_kwargs: Mapping[str, Any]) -> Prompt:
        text, salt, ids = fields.get("prompt"), fields.get("cache_salt"), fields.get("prompt_token_ids")
        check_salt(salt)
        if text is not None or ids is None:
            check_text("prompt", text)
        options = check_encode_options(tokenization_kwargs)
        if ids is None:
            ids = self.encoder.encode(fields["prompt"], options)
        elif options.get("truncation") and (keep := options.get("max_length")):
            ids = check_token_ids("prompt", ids)
            ids = ids[-keep:] if options.get("truncation_side") == "left" else ids[:keep]
        if isinstance(ids, Sized) and len(ids) + self.encoder.answer_tokens > self.encoder.max_model_len:
            raise self.encoder.too_long(f"{len(ids)} tokens")
        ids = check_token_ids("prompt", ids, self.vocab_size)
        if not ids:
            raise VLLMValidationError("prompt is empty: it needs at least 1 token", parameter="prompt")
        return Prompt(text, ids, salt)

    def params(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """A copy whose `max_tokens` is set, and cut to what the context and the KV pool have room for."""
        if not isinstance(params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            check_token_ids(name, list(getattr(params, name) or ()), self.vocab_size)
        self._check_some_token_allowed(params)
        most = self.vocab_size if self.max_logprobs == -1 else min(self.max_logprobs, self.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name)
            if count is not None and (self.vocab_size if count == -1 else count) > most:
                raise invalid(name, f"from 0 to {most} (the engine's max_logprobs)", count)
        context = self.encoder.max_model_len
        room = max(context - prompt_length, 1)  # a prefetch also ends by sampling a token, which needs no position
        if params.min_tokens > room:
            rule = f"at most {room}: the prompt takes {prompt_length} of the context's {context} tokens"
            raise invalid("min_tokens", rule, params.min_tokens)
        if params.min_tokens > self.max_new_tokens:
            raise invalid(
                "min_tokens", f"at most the engine's max_new_tokens, {self.max_new_tokens}", params.min_tokens
            )
        room = min(room, self.max_new_tokens)
        params.max_tokens = min(params.max_tokens or room, room, self._room_in_pool(params, prompt_length))
        return params

    def _room_in_pool(self, params: SamplingParams, prompt_length: int) -> int:
        """The most tokens that an answer can have and still fit the KV pool when it runs alone."""
        if params.n * prompt_length > MAX_PROMPT_COPIES:
            rule = f"at most {MAX_PROMPT_COPIES // prompt_length} for {prompt_length} prompt tokens"
            raise invalid("n", rule, params.n)
        room = self.kv_capacity - prompt_length + 1  # the last token needs no KV
        if room < max(params.min_tokens, 1):
            name, extra = ("prompt", "") if room < 1 else ("min_tokens", f" and min_tokens is {params.min_tokens}")
            beside = " beside one recurrent state" if self.has_state else ""
            raise VLLMValidationError(
                f"prompt has {prompt_length} tokens{extra}, but the whole KV cache holds {self.kv_capacity}{beside}: "
                "send fewer, or raise kv_cache_memory_bytes",
                parameter=name,
            )
        return room

    def _check_some_token_allowed(self, params: SamplingParams) -> None:
        if params.min_tokens:
            banned = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.eos_token_ids)}
            if banned.issuperset(params.allowed_token_ids or range(self.vocab_size)):
                raise invalid("min_tokens", "0 when every token that is allowed ends the answer", params.min_tokens)


def _is_long(field: object) -> bool:
    return isinstance(field, Sized) and len(field) >= (LONG_TEXT if isinstance(field, str) else LONG_IDS)


def check_salt(cache_salt: object) -> None:
    if cache_salt is not None and not check_text("cache_salt", cache_salt):
        raise invalid("cache_salt", "a string that is not empty", cache_salt)
