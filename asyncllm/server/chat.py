"""POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any

from asyncllm.async_llm import AsyncLLM
from asyncllm.inputs import TokensPrompt
from asyncllm.outputs import CompletionOutput, RequestOutput
from asyncllm.sampling_params import invalid
from asyncllm.server.answer import Answer, Json
from asyncllm.server.logprobs import chat_logprobs, prompt_logprobs
from asyncllm.server.protocol import ChatRequest
from asyncllm.text.tokenizer import Tokenizer

# Names that steer the rendering itself. With `chat_template`, a client could run a program of its own here.
_NOT_VARIABLES = {"chat_template", "conversation", "messages", "return_dict", "self", "tokenize", "tools"}


class Chats:
    """One model's chats. A parser that is not named is detected from the chat template and the vocabulary."""

    def __init__(
        self, llm: AsyncLLM, *, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        for flag, name, known in (
            ("--tool-call-parser", tool_call_parser, ("hermes", "llama3_json", "mistral")),
            ("--reasoning-parser", reasoning_parser, ("deepseek_r1", "qwen3")),
        ):
            if name is not None and name not in known:
                raise ValueError(f"{flag} must be one of {', '.join(known)}, got {name!r}")
        self._llm = llm

    async def render(self, body: ChatRequest) -> list[int]:
        """The prompt's token ids."""
        return await self._llm.render_chat(body.messages, **template_options(body))

    async def answer(self, body: ChatRequest, model_name: str) -> Answer:
        llm = self._llm
        return ChatAnswer(body, model_name, llm.get_tokenizer(), llm.generation_defaults, await self.render(body))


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
