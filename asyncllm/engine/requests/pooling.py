"""Requests that pool: which tokens they run, which states they keep, and how those become an embedding or scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from asyncllm.engine.requests.input_checker import InputChecker
from asyncllm.engine.requests.tasks import Tasks
from asyncllm.engine.scheduling.pooler import Pooler
from asyncllm.models.classifier import Classifier, Floats
from asyncllm.models.config import ModelConfig
from asyncllm.text.pairs import PAIR_ROLES, frames_pairs
from asyncllm.text.tokenizer import check_text
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.inputs import Prompt, PromptType, TextPrompt, prompt_fields
from asyncllm.types.pooling_params import PoolingParams
from asyncllm.types.sampling_params import invalid


@dataclass(frozen=True)
class Pooling:
    config: ModelConfig
    classifier: Classifier | None
    tasks: Tasks
    checker: InputChecker  # it leaves no room for an answer

    def complete(self, asked: PoolingParams | None) -> PoolingParams:
        """Checks the params against the model, and fills in what they leave unset from the checkpoint."""
        if not isinstance(asked := PoolingParams() if asked is None else asked, PoolingParams):
            raise invalid("pooling_params", "a PoolingParams", asked)
        self.tasks.require(asked.task or ("classify" if self.classifier else "embed"))
        own = self.config.pooling
        if own.unsupported:
            raise VLLMValidationError(own.unsupported, parameter="model")
        if asked.prompt_name not in (None, *own.prompts):
            names = ", ".join(own.prompts) or "it has none"
            raise invalid("prompt_name", f"one of the model's prompts ({names})", asked.prompt_name)
        if self.classifier:
            for name in ("pooling_type", "dimensions"):
                if (value := getattr(asked, name)) is not None:
                    raise invalid(name, "left out for a classifier", value)
            return replace(asked, use_activation=asked.use_activation is not False)
        if own.unknown and asked.pooling_type is None:
            raise VLLMValidationError(own.unknown, parameter="pooling_type")
        if (asked.dimensions or 0) > self.config.hidden_size:
            raise invalid("dimensions", f"at most the model's {self.config.hidden_size}", asked.dimensions)
        normalize = own.normalize is not False if asked.use_activation is None else asked.use_activation
        pooling_type = asked.pooling_type or own.type or ("MEAN" if self.config.bidirectional else "LAST")
        return replace(asked, pooling_type=pooling_type, use_activation=normalize)

    async def prompt(self, prompt: PromptType, params: PoolingParams, options: Mapping[str, Any] | None) -> Prompt:
        """A text gets the checkpoint's prompt before it. Token ids are run as they are."""
        fields = prompt_fields(prompt)
        if fields.get("prompt_token_ids") is not None:
            if params.prompt_name is not None:
                raise invalid("prompt_name", "left out with token ids", params.prompt_name)
            return (await self.checker.prompt(prompt, options))._replace(text=None)
        text, salt = check_text("prompt", fields.get("prompt")), fields.get("cache_salt")
        if self.config.pooling.uses_chat_template:
            return await self._as_messages({"user": text}, params, salt, options)
        prompt = TextPrompt(prompt=self._cased(self._prefix(params) + text))
        if salt is not None:
            prompt["cache_salt"] = salt
        return await self.checker.prompt(prompt, options)

    async def pair(
        self, query: str, document: str, params: PoolingParams, salt: str | None, options: Mapping[str, Any] | None
    ) -> Prompt:
        encoder, in_template = self.checker.encoder, self.config.pooling.uses_chat_template
        by_role = {role: check_text(role, text) for role, text in zip(PAIR_ROLES, (query, document), strict=True)}
        if in_template or (in_template is None and frames_pairs(encoder.tokenizer.chat_template)):
            return await self._as_messages(by_role, params, salt, options)
        texts = self._cased(self._prefix(params) + query), self._cased(document)
        prompt = await self.checker.framed(partial(encoder.encode_pair, *texts), texts, salt, options)
        has_types = self.config.encoder is not None and self.config.encoder.token_types > 1
        return prompt if has_types else prompt._replace(second_text_tokens=0)

    def pooler(self, params: PoolingParams, prompt: Prompt) -> Pooler:
        tokens = prompt.token_ids
        if self.classifier:
            padding = self.classifier.config.padding_token
            last_real = next((at for at in reversed(range(len(tokens))) if tokens[at] != padding), 0)
            position = 0 if self.config.encoder else last_real
            return Pooler(range(position, position + 1))
        first = 0 if self.config.pooling.pools_prompt or prompt.text is None else self._prefix_tokens(params)
        positions = range(min(first, len(tokens) - 1), len(tokens))
        kept = {"CLS": positions[:1], "LAST": positions[-1:]}.get(str(params.pooling_type), positions)
        return Pooler(kept, takes_max=params.pooling_type == "MAX")

    def result(self, params: PoolingParams, pooler: Pooler) -> Floats:
        vector = pooler.result()[: params.dimensions]
        if self.classifier:
            return self.classifier.scores(vector.astype(np.float32), bool(params.use_activation))
        if params.use_activation:
            vector /= max(float(np.sqrt(np.square(vector).sum())), 1e-12)
        return vector.astype(np.float32)

    async def _as_messages(
        self, by_role: dict[str, str], params: PoolingParams, salt: str | None, options: Mapping[str, Any] | None
    ) -> Prompt:
        texts = {role: self._cased(text) for role, text in by_role.items()}
        encode = partial(self.checker.encoder.encode_messages, self._cased(self._prefix(params)), texts)
        return await self.checker.framed(lambda checked: (encode(checked), 0), texts.values(), salt, options)

    def _prefix(self, params: PoolingParams) -> str:
        own = self.config.pooling
        return own.default_prompt if params.prompt_name is None else own.prompts[params.prompt_name]

    def _prefix_tokens(self, params: PoolingParams) -> int:
        """As sentence-transformers counts them: with the special tokens before the prompt, but not one after it."""
        tokenizer = self.checker.encoder.tokenizer
        tokens = tokenizer.encode(self._cased(prefix)) if (prefix := self._prefix(params)) else []
        return len(tokens) - (bool(tokens) and tokens[-1] in tokenizer.special_ids)

    def _cased(self, text: str) -> str:
        """A tokenizer lowercases each letter by itself, whereas Python gives a word's last sigma its own form."""
        return text.replace("Σ", "Σ".lower()).lower() if self.config.pooling.lowercase else text
