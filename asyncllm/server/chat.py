"""POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any

from asyncllm.inputs import TokensPrompt
from asyncllm.outputs import CompletionOutput, RequestOutput
from asyncllm.sampling_params import invalid
from asyncllm.server.answer import Answer, Json
from asyncllm.server.logprobs import chat_logprobs, prompt_logprobs
from asyncllm.server.protocol import ChatRequest
from asyncllm.text.tokenizer import Tokenizer

# Names that steer the rendering itself. With `chat_template`, a client could run a program of its own here.
_NOT_VARIABLES = {"chat_template", "conversation", "messages", "return_dict", "self", "tokenize", "tools"}


def template_options(request: ChatRequest) -> Json:
    if reserved := request.chat_template_kwargs.keys() & _NOT_VARIABLES:
        raise invalid("chat_template_kwargs", "variables of the template only", min(reserved))
    prompts = request.add_generation_prompt
    return {
        "add_generation_prompt": not request.continue_final_message if prompts is None else prompts,
        "continue_final_message": request.continue_final_message,
        "add_special_tokens": request.add_special_tokens,
        "documents": request.documents,
    } | request.chat_template_kwargs


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, model: str, tokenizer: Tokenizer, defaults: Mapping[str, Any], token_ids: list[int]
    ) -> None:
        if request.echo:
            raise invalid("echo", "false: only /v1/completions echoes", True)
        if request.top_logprobs and not request.logprobs:
            raise invalid("logprobs", "true when top_logprobs is set", False)
        self._tokenizer = tokenizer
        self._about_prompt: Json = {"prompt_token_ids": token_ids} if request.return_token_ids else {}
        prompt = TokensPrompt(prompt_token_ids=token_ids)
        if request.cache_salt is not None:
            prompt["cache_salt"] = request.cache_salt
        params = request.sampling_params(
            defaults,
            max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        super().__init__(request, model, [prompt], params)

    def message(self, choices: list[Json], *, with_usage: bool) -> Json:
        about_prompt, self._about_prompt = self._about_prompt, {}  # only the first chunk carries it
        return super().message(choices, with_usage=with_usage) | about_prompt

    def _content(self, index: int, output: RequestOutput, part: CompletionOutput, first: bool) -> Json:
        said = {"role": "assistant", "content": part.text} if first else {"content": part.text}
        content: Json = {"delta" if self.request.stream else "message": said, "logprobs": None}
        if (top := self.params.logprobs) is not None:
            content["logprobs"] = chat_logprobs(self._tokenizer, part.token_ids, part.logprobs or (), top)
        if output.prompt_logprobs and part.index == 0:
            self._about_prompt["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        return content
