"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from asyncllm.chat.events import FinishReason
from asyncllm.llm import AsyncLLM
from asyncllm.server.http.generation import Generation
from asyncllm.server.http.model_names import ServedModel
from asyncllm.server.openai.bodies import Completion, CompletionChoice, CompletionLogprobs
from asyncllm.server.openai.choices import ChoicesWriter, ChoiceUpdate
from asyncllm.server.openai.logprobs import Positions, completion_logprobs, prompt_logprobs
from asyncllm.server.openai.requests import MAX_CHOICES, CompletionRequest, read_prompts
from asyncllm.types.outputs import CompletionOutput, RequestOutput
from asyncllm.types.sampling_params import invalid

_OBJECT = "text_completion"


class CompletionWriter(ChoicesWriter[Completion]):
    """Works out the `generation` that a request asks for, and writes its response."""

    _request: CompletionRequest

    def __init__(self, llm: AsyncLLM, request: CompletionRequest, model: ServedModel) -> None:
        super().__init__(request, model.name, "cmpl", _OBJECT)
        self._tokenizer = llm.tokenizer
        # Evaluation harnesses score a prompt with echo and max_tokens 0. The engine samples one token, which we drop.
        self._drops_answers = request.echo and request.answer_length() == 0
        self._offsets: dict[int, int] = {}  # by choice: how many characters its logprobs have covered
        self._prompt_logprobs: dict[int, Positions] = {}  # by prompt

        chosen = {"max_tokens": 1 if self._drops_answers else request.answer_length(), "logprobs": request.logprobs}
        if request.echo and request.prompt_logprobs is None:
            chosen["prompt_logprobs"] = request.logprobs
        prompts = read_prompts("prompt", request.prompt, request.cache_salt)
        params = request.sampling_params(llm.generation_defaults, **chosen)
        if len(prompts) * params.n > MAX_CHOICES:
            raise invalid("n", f"such that n times the {len(prompts)} prompts is at most {MAX_CHOICES}", params.n)
        options = request.tokenization_kwargs(llm.max_model_len)
        self.generation = Generation(self.id, prompts, params, model.adapter, request.priority, options)

    def _updates(self, prompt_index: int, output: RequestOutput) -> list[ChoiceUpdate]:
        if output.prompt_logprobs:  # the engine reports them once, but each of the prompt's n choices echoes them
            self._prompt_logprobs[prompt_index] = output.prompt_logprobs
        if self._drops_answers:
            empty = [CompletionOutput(answer.index, "", [], finish_reason="length") for answer in output.outputs]
            output = replace(output, outputs=empty)
        return super()._updates(prompt_index, output)

    def _body(self, updates: list[ChoiceUpdate]) -> Completion:
        choices = map(self._choice, updates)
        return {"id": self.id, "object": _OBJECT, "created": self._created, "model": self._model, "choices": choices}

    def _chunk(self, update: ChoiceUpdate) -> Completion:
        choices = [self._choice(update)]
        return {"id": self.id, "object": _OBJECT, "created": self._created, "model": self._model, "choices": choices}

    def _choice(self, update: ChoiceUpdate) -> CompletionChoice:
        """Fields that repeat the prompt are lazy, so that only the choice being written holds a copy of it."""
        request, output, text = self._request, update.output, update.answer.text
        reason = cast("FinishReason | None", update.answer.finish_reason)
        choice: CompletionChoice = {"text": text, "logprobs": None, "index": update.index, "finish_reason": reason}
        if request.logprobs is not None:
            choice["logprobs"] = partial(self._logprobs, update)
        if update.is_first and request.echo:
            given = output.prompt if request.truncate_prompt_tokens is None else None
            choice["text"] = lambda: (given or self._tokenizer.decode(output.prompt_token_ids)) + text
        if update.is_first and request.return_token_ids:
            choice["prompt_token_ids"] = output.prompt_token_ids
        if request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs or ())
        return self._with_extras(choice, update.answer)

    def _logprobs(self, update: ChoiceUpdate) -> CompletionLogprobs:
        request, index, answer = self._request, update.index, update.answer
        # If the request was aborted early, only a part of its prompt has been scored.
        scored = self._prompt_logprobs.get(index // request.n, ()) if update.is_first and request.echo else ()
        tokens, parts = (
            update.output.prompt_token_ids[: len(scored)] + answer.token_ids,
            [scored, answer.logprobs or ()],
        )
        offsets = self._text_offsets(index, tokens)
        return completion_logprobs(self._tokenizer, tokens, parts, offsets, request.return_tokens_as_token_ids)

    def _text_offsets(self, index: int, tokens: Sequence[int]) -> Iterator[int]:
        """Counting lazily is safe, because a chunk is fully written before the choice's next one is made."""
        for token in tokens:
            yield (offset := self._offsets.get(index, 0))
            characters = sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))  # UTF-8 first bytes
            self._offsets[index] = offset + characters
