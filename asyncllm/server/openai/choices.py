"""What the two generating routes have in common: choices, their envelope, and the token counts."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from asyncllm.server.openai.requests import MAX_CHOICES, GenerationRequest
from asyncllm.types.inputs import PromptType
from asyncllm.types.outputs import CompletionOutput, RequestOutput
from asyncllm.types.sampling_params import SamplingParams, invalid

Json = dict[str, Any]


class Answer(ABC):
    """One HTTP request: what to ask of the engine, and how to word what comes back."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, request: GenerationRequest, model: str, prompts: Sequence[PromptType], params: SamplingParams
    ) -> None:
        if len(prompts) * params.n > MAX_CHOICES:
            raise invalid("n", f"such that n times the {len(prompts)} prompts is at most {MAX_CHOICES}", params.n)
        self.request = request
        self.prompts = prompts
        self.params = params
        self.tokenization_kwargs: Json | None = None
        self.id = f"{self.id_prefix}-{request.request_id}"
        kind = self.chunk_object if request.stream else self.whole_object
        self.envelope: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._latest: dict[int, RequestOutput] = {}  # by prompt
        self._completion_tokens = 0

    def choices(self, prompt_index: int, output: RequestOutput) -> list[Json]:
        """Take in an output of one prompt, whole or a delta. A delta with nothing to show gives no choice."""
        self._latest[prompt_index] = output
        choices = []
        for part in output.outputs:
            self._completion_tokens += len(part.token_ids)
            index = prompt_index * self.params.n + part.index
            first = index not in self._begun
            if first:
                self._begun.add(index)
            elif not (part.text or part.finish_reason or part.logprobs or self.request.return_token_ids):
                continue
            if (choice := self._content(index, output, part, first)) is None:
                continue
            choice["index"] = index
            choice.setdefault("finish_reason", part.finish_reason)
            if part.finish_reason:
                choice["stop_reason"] = part.stop_reason
            if self.request.return_token_ids:
                choice["token_ids"] = part.token_ids
            choices.append(choice)
        return choices

    def message(self, choices: list[Json], *, with_usage: bool) -> Json:
        """The response's body, or its next chunk."""
        message = {**self.envelope, "choices": choices}
        if with_usage:
            message["usage"] = self.usage()
        return message

    def usage(self) -> Json:
        prompt_tokens = cached = 0
        by_tier: dict[str, int] = {}
        for output in self._latest.values():
            prompt_tokens += len(output.prompt_token_ids)
            cached += output.num_cached_tokens or 0
            for tier, count in output.cached_tokens_by_tier.items():
                by_tier[tier] = by_tier.get(tier, 0) + count
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached, "cached_tokens_by_tier": by_tier},
        }

    @abstractmethod
    def _content(self, index: int, output: RequestOutput, part: CompletionOutput, first: bool) -> Json | None:
        """The route's own fields of choice `index`, which may have a `finish_reason`. None: nothing to show yet."""
