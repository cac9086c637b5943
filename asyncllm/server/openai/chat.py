"""POST /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.to_thread

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.thinking import without_thoughts
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import ToolConfig, read_offer
from asyncllm.chat.tools.formats import PLAIN, CallFormat
from asyncllm.chat.tools.grammar import constrain
from asyncllm.chat.tools.parser import AnswerParser, CallDelta, Delta, Expected
from asyncllm.llm import AsyncLLM
from asyncllm.server.openai.choices import Answer, Json
from asyncllm.server.openai.logprobs import chat_logprobs, prompt_logprobs
from asyncllm.server.openai.requests import ChatRequest
from asyncllm.server.openai.structured import read_constraint
from asyncllm.text.chat_template import read_texts
from asyncllm.text.detokenizer import ParamsWithMarkers
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.inputs import TokensPrompt
from asyncllm.types.outputs import CompletionOutput, RequestOutput
from asyncllm.types.sampling_params import MAX_LOGIT_BIAS, SamplingParams, invalid

_PROMPT_END = 16  # tokens: enough for a thought's opener and its newlines, even byte by byte

_Result = TypeVar("_Result")


class Chats:
    """One model's chats. A parser that is not named is detected from the chat template and the vocabulary."""

    def __init__(
        self, llm: AsyncLLM, *, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        self._llm = llm
        self._tokenizer = llm.get_tokenizer()
        self._dialect = ChatFormat(self._tokenizer, tool_call_parser, reasoning_parser)

    async def render(self, body: ChatRequest) -> list[int]:
        """The prompt's token ids."""
        return (await self._read(body))[1]

    async def answer(self, body: ChatRequest, model_name: str) -> Answer:
        if body.echo:
            raise invalid("echo", "false: only /v1/completions echoes", True)
        if body.top_logprobs and not body.logprobs:
            raise invalid("logprobs", "true when top_logprobs is set", False)
        offer, token_ids = await self._read(body)

        def plan() -> Answer:
            expected = self._expected(body, offer, token_ids)
            params = self._params(body, offer, expected)
            return ChatAnswer(body, model_name, self._tokenizer, token_ids, params, expected, offer)

        return await _run(body, plan)

    async def _read(self, body: ChatRequest) -> tuple[ToolConfig, list[int]]:
        offer = await _run(body, lambda: read_offer(body.tools, body.tool_choice, body.parallel_tool_calls))
        options = _template_options(body, offer) | body.truncation(self._llm.max_model_len)
        encoder = ChatEncoder(PromptEncoder(self._llm.tokenizer, self._llm.max_model_len), self._dialect)
        return offer, await encoder.encode(body.messages, **options)

    def _expected(self, body: ChatRequest, offer: ToolConfig, token_ids: list[int]) -> Expected:
        thoughts = self._dialect.thoughts
        thinking = False
        if thoughts:
            if body.continue_final_message:
                begun = "".join(read_texts(body.messages[-1].get("content")))
                thinking = begun.rfind(thoughts.opener) > begun.rfind(thoughts.closer)
            end = self._tokenizer.decode(token_ids[-_PROMPT_END:]).rstrip()
            thinking = thinking or end.endswith(thoughts.opener)
            if end.endswith(thoughts.closer) or (body.reasoning_effort == "none" and not thinking):
                thoughts = None
        json_or_calls = (body.response_format or {}).get("type", "text") != "text"
        return Expected(self._call_format(offer), offer.tools.keys(), offer.parallel, thoughts, thinking, json_or_calls)

    def _call_format(self, offer: ToolConfig) -> CallFormat | None:
        if offer.mode == "none":
            return None
        support = self._dialect.tools
        if support.is_native and not support.calls and not offer.forced:
            raise VLLMValidationError(
                "tool_choice is auto, but this model's format for calls is not known. "
                "Serve it with a --tool-call-parser, or set tool_choice to required, none or a function",
                parameter="tool_choice",
            )
        return support.calls or PLAIN

    def _params(self, body: ChatRequest, offer: ToolConfig, expected: Expected) -> SamplingParams:
        dialect = self._dialect
        asked = read_constraint(body.response_format, body.structured_outputs)
        params = body.sampling_params(
            self._llm.generation_defaults,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=constrain(dialect, expected, offer, asked),
        )
        if body.tools and offer.mode == "none" and (unwanted := dialect.tools.calls):
            # The prompt still shows the tools, so that it stays cached.
            openers = dict.fromkeys(dialect.tokens([unwanted.opener]), -MAX_LOGIT_BIAS)
            params.logit_bias = openers | (params.logit_bias or {}) or None
        if body.reasoning_effort == "none":
            params = without_thoughts(params, dialect)
        markers = dialect.tokens(expected.markers)
        return ParamsWithMarkers(**vars(params), markers=markers) if markers else params


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request: ChatRequest,
        model: str,
        tokenizer: Tokenizer,
        token_ids: list[int],
        params: SamplingParams,
        expected: Expected,
        offer: ToolConfig,
    ) -> None:
        self._tokenizer = tokenizer
        self._calls = expected.calls
        self._parsers: defaultdict[int, AnswerParser] = defaultdict(lambda: AnswerParser(expected))
        self._shows_reasoning = request.include_reasoning
        self._reason_after_calls = "stop" if offer.mode == "named" else "tool_calls"
        self._about_prompt: Json = {"prompt_token_ids": token_ids} if request.return_token_ids else {}
        prompt = TokensPrompt(prompt_token_ids=token_ids)
        if request.cache_salt is not None:
            prompt["cache_salt"] = request.cache_salt
        super().__init__(request, model, [prompt], params)

    def message(self, choices: list[Json], *, with_usage: bool) -> Json:
        about_prompt, self._about_prompt = self._about_prompt, {}  # only the first chunk carries it
        return super().message(choices, with_usage=with_usage) | about_prompt

    def _content(self, index: int, output: RequestOutput, part: CompletionOutput, first: bool) -> Json | None:
        parser, last = self._parsers[index], part.finished()
        said = self._said(parser.feed(part.text, last=last))
        if not (said or first or last or part.logprobs or self.request.return_token_ids):
            return None
        # Beside calls, no content is null. A stream can't know that until it ends.
        if not self._calls or (last and not parser.has_calls):
            said.setdefault("content", "")
        if first:
            said = {"role": "assistant", "content": None} | said
        content: Json = {"delta" if self.request.stream else "message": said, "logprobs": None}
        if part.finish_reason == "stop" and parser.has_calls and parser.calls_are_whole:
            content["finish_reason"] = self._reason_after_calls
        if (top := self.params.logprobs) is not None:
            content["logprobs"] = chat_logprobs(self._tokenizer, part.token_ids, part.logprobs or (), top)
        if output.prompt_logprobs and part.index == 0:
            self._about_prompt["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        return content

    def _said(self, delta: Delta) -> Json:
        said: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning and self._shows_reasoning:
            said["reasoning"] = delta.reasoning
        if delta.calls:
            said["tool_calls"] = [self._call(call) for call in delta.calls]
        return said

    def _call(self, delta: CallDelta) -> Json:
        call: Json = {"index": delta.number} if self.request.stream else {}
        if delta.name is None:
            return call | {"function": {"arguments": delta.arguments}}
        function = {"name": delta.name, "arguments": delta.arguments}
        return call | {"id": (self._calls or PLAIN).new_id(), "type": "function", "function": function}


async def _run(body: ChatRequest, work: Callable[[], _Result]) -> _Result:
    """Off the loop if it may have much JSON to read. A plain chat is spared the trip."""
    if body.tools or body.response_format or body.structured_outputs:
        return await anyio.to_thread.run_sync(work)
    return work()


def _template_options(request: ChatRequest, offer: ToolConfig) -> dict[str, Any]:
    prompts = request.add_generation_prompt
    return {
        "add_generation_prompt": not request.continue_final_message if prompts is None else prompts,
        "continue_final_message": request.continue_final_message,
        "add_special_tokens": request.add_special_tokens,
        "documents": request.documents,
        "tools": request.tools,
        "reasoning_effort": request.reasoning_effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    } | ({"tool_choice": "none"} if request.tools and offer.mode == "none" else {})
