"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from asyncllm.llm import AsyncLLM
from asyncllm.server.openai.choices import Answer, Json
from asyncllm.server.openai.logprobs import Positions, completion_logprobs, prompt_logprobs
from asyncllm.server.openai.requests import CompletionRequest, read_prompts
from asyncllm.types.outputs import CompletionOutput, RequestOutput


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: str, llm: AsyncLLM) -> None:
        self._tokenizer = llm.get_tokenizer()
        self._echo = request.echo
        self._as_ids = request.return_tokens_as_token_ids
        # Evaluation harnesses score a prompt with echo and max_tokens 0. The engine draws one token, which is dropped.
        self._prompt_only = request.echo and request.answer_length() == 0
        self._offsets: dict[int, int] = {}
        self._prompt_logprobs: dict[int, Positions] = {}
        chosen = {"max_tokens": 1 if self._prompt_only else request.answer_length(), "logprobs": request.logprobs}
        if request.echo and request.prompt_logprobs is None:
            chosen["prompt_logprobs"] = request.logprobs
        prompts = read_prompts("prompt", request.prompt, request.cache_salt)
        super().__init__(request, model, prompts, request.sampling_params(llm.generation_defaults, **chosen))
        self._truncation = request.truncation(llm.max_model_len)
        self.tokenization_kwargs = {"add_special_tokens": request.add_special_tokens} | self._truncation

    def choices(self, prompt_index: int, output: RequestOutput) -> list[Json]:
        if output.prompt_logprobs:  # a stream reports them once, and each of its n choices echoes them
            self._prompt_logprobs[prompt_index] = output.prompt_logprobs
        if self._prompt_only:
            nothing = [CompletionOutput(part.index, "", [], finish_reason="length") for part in output.outputs]
            output = replace(output, outputs=nothing)
        return super().choices(prompt_index, output)

    def _content(self, index: int, output: RequestOutput, part: CompletionOutput, first: bool) -> Json:
        """What repeats the prompt is given as a function, so that only the choice being written holds a copy."""
        content: Json = {"text": part.text, "logprobs": None}
        if self.params.logprobs is not None:
            content["logprobs"] = partial(self._logprobs, index, output, part, echoed=first and self._echo)
        if first and self._echo:
            given = None if self._truncation else output.prompt
            content["text"] = lambda: (given or self._tokenizer.decode(output.prompt_token_ids)) + part.text
        if first and self.request.return_token_ids:
            content["prompt_token_ids"] = output.prompt_token_ids
        if self.request.prompt_logprobs is not None:
            content["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs or ())
        return content

    def _logprobs(self, index: int, output: RequestOutput, part: CompletionOutput, echoed: bool) -> Json:
        # A request that was aborted early has not scored all of its prompt.
        scored = self._prompt_logprobs.get(index // self.params.n, ()) if echoed else ()
        tokens, parts = output.prompt_token_ids[: len(scored)] + part.token_ids, [scored, part.logprobs or ()]
        return completion_logprobs(self._tokenizer, tokens, parts, self._text_offsets(index, tokens), self._as_ids)

    def _text_offsets(self, index: int, tokens: Sequence[int]) -> Iterator[int]:
        """Counted as they are written, which is before the choice's next chunk is made."""
        for token in tokens:
            yield (offset := self._offsets.get(index, 0))
            begun = sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))  # characters
            self._offsets[index] = offset + begun
