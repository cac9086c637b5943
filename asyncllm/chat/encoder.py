"""Turns a chat's messages into the token ids of its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio.to_thread

from asyncllm.chat.prompt import render_prompt
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.text.prompt_encoder import ENCODE_OPTIONS, PromptEncoder, check_encode_options
from asyncllm.types.sampling_params import invalid


@dataclass(frozen=True)
class ChatEncoder:
    encoder: PromptEncoder
    chat_format: ChatFormat

    async def encode(self, messages: Sequence[Any], /, **options: Any) -> list[int]:
        """Renders and tokenizes on a thread. `options` are those of `render_prompt` and of the tokenizer."""
        return await anyio.to_thread.run_sync(partial(self.encode_blocking, messages, **options))

    def encode_blocking(self, messages: Sequence[Any], /, **options: Any) -> list[int]:
        given = {name: options.pop(name, None) for name in ENCODE_OPTIONS}
        encode_options = {"add_special_tokens": False} | check_encode_options(given)
        if encode_options.get("truncation") and "max_length" not in encode_options:
            raise invalid("max_length", "given with truncation", None)
        return self.encoder.encode(render_prompt(self.chat_format, messages, **options), encode_options)
