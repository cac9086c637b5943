"""Runs a chat for any API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import anyio.to_thread
from starlette.types import Send

from asyncllm.chat.input import ChatInput
from asyncllm.chat.planner import ChatPlan, ChatPlanner
from asyncllm.chat.template_defaults import with_defaults
from asyncllm.llm import AsyncLLM
from asyncllm.server.api.billing_line import without_billing_line
from asyncllm.server.api.fields import SamplingRequest
from asyncllm.server.http.generation import Generation, GenerationRunner
from asyncllm.server.http.model_names import ServedModel
from asyncllm.server.http.response_writer import ResponseWriter
from asyncllm.types.sampling_params import MAX_COUNT

_Body = TypeVar("_Body")


@dataclass(frozen=True)
class ChatService:
    """An API reads its request as a `ChatInput`. What is the same in all requests is added here."""

    llm: AsyncLLM
    planner: ChatPlanner
    runner: GenerationRunner
    template_defaults: Mapping[str, Any]

    async def render(self, request: SamplingRequest, chat: ChatInput) -> list[int]:
        """The prompt's token ids. They may be more than the context holds: clients ask in order to learn that."""
        uncut = {"truncation": True, "max_length": MAX_COUNT}  # this cuts nothing, and lifts the context's limit
        chat = self._completed(request, chat)
        return await self.planner.render(replace(chat, tokenization_kwargs={**uncut, **chat.tokenization_kwargs}))

    async def plan(self, request: SamplingRequest, chat: ChatInput, **chosen: Any) -> ChatPlan:
        """`chosen` are sampling parameters that the request has under names of its own."""
        self.llm.tasks.require("generate")
        read = partial(request.sampling_params, self.llm.generation_defaults, **chosen)
        has_schema = bool(request.wants_json() or request.structured_outputs)
        return await self.planner.plan(self._completed(request, chat), await on_thread_if(has_schema, read))

    async def answer(
        self,
        request: SamplingRequest,
        model: ServedModel,
        plan: ChatPlan,
        writer: ResponseWriter[_Body],
        send: Send,
    ) -> _Body | None:
        generation = Generation(writer.id, [plan.prompt], plan.params, model.adapter, request.priority)
        return await self.runner.run(generation, writer, send)

    def _completed(self, request: SamplingRequest, chat: ChatInput) -> ChatInput:
        return replace(
            chat,
            messages=without_billing_line(chat.messages),
            chat_template_kwargs=with_defaults(chat, self.template_defaults),
            json_or_calls=request.wants_json(),
            tokenization_kwargs=request.tokenization_kwargs(self.llm.max_model_len),
            cache_salt=request.cache_salt,
        )


async def on_thread_if(is_large: bool, read: Callable[[], _Body]) -> _Body:
    """A thread keeps much JSON from holding up the event loop, but a plain chat is faster without one."""
    return await anyio.to_thread.run_sync(read) if is_large else read()
