"""POST /v1/chat/completions: writes the events of `asyncllm.chat` as OpenAI's messages."""

from collections import defaultdict
from functools import partial

from starlette.types import Send

from asyncllm.chat.events import Finish, FinishReason
from asyncllm.chat.message import AssistantMessage, add_events, new_message
from asyncllm.chat.planner import ChatPlan
from asyncllm.chat.tools.parser import AnswerParser
from asyncllm.server.api.chats import ChatService
from asyncllm.server.http.model_names import ServedModel
from asyncllm.server.openai import bodies
from asyncllm.server.openai.bodies import ChatChunk, ChatChunkChoice, ChatCompletion
from asyncllm.server.openai.chat_input import read_chat_input
from asyncllm.server.openai.choices import ChoicesWriter, ChoiceUpdate
from asyncllm.server.openai.logprobs import chat_logprobs, prompt_logprobs
from asyncllm.server.openai.requests import ChatRequest
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.outputs import CompletionOutput
from asyncllm.types.sampling_params import invalid


async def answer_chat(
    chats: ChatService, request: ChatRequest, model: ServedModel, send: Send
) -> ChatCompletion | None:
    if request.echo:
        raise invalid("echo", "false: only /v1/completions echoes", True)
    if request.top_logprobs and not request.logprobs:
        raise invalid("logprobs", "true when top_logprobs is set", False)
    chat = await read_chat_input(request)
    plan = await chats.plan(request, chat, logprobs=request.top_logprobs if request.logprobs else None)
    writer = ChatWriter(request, model.name, chats.llm.tokenizer, plan, chat.tool_choice.mode == "named")
    return await chats.answer(request, model, plan, writer, send)


class ChatWriter(ChoicesWriter[ChatCompletion]):
    _request: ChatRequest

    def __init__(self, request: ChatRequest, model: str, tokenizer: Tokenizer, plan: ChatPlan, is_named: bool) -> None:
        """`is_named` tells whether `tool_choice` names one function."""
        super().__init__(request, model, "chatcmpl", "chat.completion.chunk")
        self._tokenizer = tokenizer
        # OpenAI reports "stop" after the call of a function that `tool_choice` has named.
        self._reason_after_calls: FinishReason = "stop" if is_named else "tool_calls"
        self._may_call = plan.answer_format.calls is not None
        self._parsers: defaultdict[int, AnswerParser] = defaultdict(partial(AnswerParser, plan.answer_format))
        self._must_send_prompt_ids = request.return_token_ids  # only a stream's first chunk has them

    def _body(self, updates: list[ChoiceUpdate]) -> ChatCompletion:
        def choice(update: ChoiceUpdate) -> bodies.ChatChoice:
            (message, reason), logprobs = self._parse(update), self._logprobs(update.answer)
            made = bodies.ChatChoice(message=message, logprobs=logprobs, index=update.index, finish_reason=reason)
            return self._with_extras(made, update.answer)

        choices, kind, output = map(choice, updates), "chat.completion", updates[0].output
        body = ChatCompletion(id=self.id, object=kind, created=self._created, model=self._model, choices=choices)
        if self._must_send_prompt_ids:
            body["prompt_token_ids"] = output.prompt_token_ids
        if output.prompt_logprobs:
            body["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        return body

    def _chunk(self, update: ChoiceUpdate) -> ChatChunk | None:
        (delta, reason), answer = self._parse(update), update.answer
        if not (delta or self._has_non_text_output(answer)):
            return None
        if not self._may_call:  # without tools, every chunk has a content, even if it is empty
            delta["content"] = delta.get("content") or ""
        choice = ChatChunkChoice(delta=delta, logprobs=self._logprobs(answer), index=update.index, finish_reason=reason)
        choices, kind = [self._with_extras(choice, answer)], self._chunk_object
        chunk = ChatChunk(id=self.id, object=kind, created=self._created, model=self._model, choices=choices)
        if self._must_send_prompt_ids:
            chunk["prompt_token_ids"], self._must_send_prompt_ids = update.output.prompt_token_ids, False
        return chunk

    def _parse(self, update: ChoiceUpdate) -> tuple[AssistantMessage, FinishReason | None]:
        """The message or delta for the update's text, and the reason if the choice has finished."""
        parser, message = self._parsers[update.index], new_message() if update.is_first else {}
        events = parser.read(update.answer)
        add_events(message, events, is_delta=self._request.stream, has_calls=parser.has_calls)
        if not self._request.include_reasoning:
            message.pop("reasoning", None)
        if not (events and isinstance(last := events[-1], Finish)):
            return message, None
        return message, self._reason_after_calls if last.reason == "tool_calls" else last.reason

    def _logprobs(self, answer: CompletionOutput) -> bodies.ChatLogprobs | None:
        if not self._request.logprobs:
            return None
        return chat_logprobs(self._tokenizer, answer.token_ids, answer.logprobs or (), self._request.top_logprobs)
