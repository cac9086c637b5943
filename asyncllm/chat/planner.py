"""Works out what the engine must run for a chat, and how its answers are to be parsed."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import anyio.to_thread

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.input import ChatInput
from asyncllm.chat.options import with_generation_prompt
from asyncllm.chat.thinking import params_for_effort
from asyncllm.chat.tools.answer_format import AnswerFormat
from asyncllm.chat.tools.config import AUTO, ToolConfig, read_tools
from asyncllm.chat.tools.formats import PLAIN
from asyncllm.chat.tools.grammar import constrain, forbid_calls
from asyncllm.chat.tools.markup import CallFormat, ThoughtFormat
from asyncllm.text.chat_template import read_messages
from asyncllm.text.detokenizer import ParamsWithMarkers
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.inputs import TokensPrompt
from asyncllm.types.sampling_params import MAX_LOGIT_BIAS, SamplingParams

_PROMPT_END_TOKENS = 16  # enough for a thought's opener and its newlines, even at one byte a token


class ChatPlan(NamedTuple):
    """Run `prompt` with `params`, and give each answer's outputs to an `AnswerParser(answer_format)` of its own."""

    prompt: TokensPrompt
    params: SamplingParams
    answer_format: AnswerFormat


class ChatPlanner:
    """Plans one model's chats. The work is done on a thread, since templates and large schemas take long."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder = encoder
        self._format = encoder.chat_format

    async def render(self, chat: ChatInput) -> list[int]:
        """The token ids of the prompt that `plan` would give."""
        return (await anyio.to_thread.run_sync(self._render, chat))[0]

    async def plan(self, chat: ChatInput, params: SamplingParams) -> ChatPlan:
        """The plan's parameters are a copy of `params` that also enforces the choice of tools and of reasoning."""
        return await anyio.to_thread.run_sync(self._plan, chat, params)

    def _render(self, chat: ChatInput) -> tuple[list[int], ToolConfig]:
        tool_config = self._read_tools(chat)
        options: dict[str, Any] = {
            "continue_final_message": chat.continue_final_message,
            "documents": chat.documents,
            "tools": chat.tools,
            "reasoning_effort": chat.reasoning_effort,
            "chat_template_kwargs": chat.chat_template_kwargs,
            **chat.template_options,
            **chat.tokenization_kwargs,
        }
        if chat.add_generation_prompt is not None:
            options["add_generation_prompt"] = chat.add_generation_prompt
        if chat.tools and chat.tool_choice.mode == "none":
            options["tool_choice"] = "none"
        return self._encoder.encode_blocking(chat.messages, **with_generation_prompt(options)), tool_config

    def _read_tools(self, chat: ChatInput) -> ToolConfig:
        try:
            tool_config = read_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
            if not chat.must_parse_calls:
                self._call_format(tool_config)
        except VLLMValidationError as error:
            if chat.must_parse_calls:
                raise
            warnings.warn(f"tool calls will be left as text: {error}", stacklevel=1)
            return read_tools(None, AUTO, chat.parallel_tool_calls)
        return tool_config

    def _plan(self, chat: ChatInput, params: SamplingParams) -> ChatPlan:
        token_ids, tool_config = self._render(chat)
        prompt = TokensPrompt(prompt_token_ids=token_ids)
        if chat.cache_salt is not None:
            prompt["cache_salt"] = chat.cache_salt
        may_think = chat.thinks_before_constraint or not params.structured_outputs
        answer_format = self._answer_format(chat, tool_config, token_ids, self._format.thoughts if may_think else None)
        return ChatPlan(prompt, self._params(chat, params, tool_config, answer_format), answer_format)

    def _answer_format(
        self, chat: ChatInput, tool_config: ToolConfig, token_ids: list[int], thoughts: ThoughtFormat | None
    ) -> AnswerFormat:
        """The end of the prompt tells whether the answer starts inside a thought, may open one, or comes after one."""
        thinking = False
        if thoughts:
            if chat.continue_final_message:
                begun = "".join(read_messages(chat.messages[-1:])[0]["content"])
                thinking = begun.rfind(thoughts.opener) > begun.rfind(thoughts.closer)
            end = self._format.tokenizer.decode(token_ids[-_PROMPT_END_TOKENS:]).rstrip()
            thinking = thinking or end.endswith(thoughts.opener)
            if thoughts.channels:  # the reply has a header too, unless the prompt has that
                thoughts = None if chat.continue_final_message and not thinking else thoughts
            elif end.endswith(thoughts.closer) or (chat.reasoning_effort == "none" and not thinking):
                thoughts = None
        calls = self._call_format(tool_config)
        return AnswerFormat(calls, tool_config.tools, tool_config.parallel, thoughts, thinking, chat.json_or_calls)

    def _call_format(self, tool_config: ToolConfig) -> CallFormat | None:
        if tool_config.mode == "none":
            return None
        support = self._format.tools
        if support.is_native and not support.calls and not tool_config.forced:
            raise VLLMValidationError(
                "tool_choice is auto, but this model's format for calls is not known. "
                "Serve it with a --tool-call-parser, or set tool_choice to required, none or a function",
                parameter="tool_choice",
            )
        return support.calls or PLAIN

    def _params(
        self, chat: ChatInput, params: SamplingParams, tool_config: ToolConfig, answer_format: AnswerFormat
    ) -> SamplingParams:
        constraint = constrain(self._format, answer_format, tool_config, params.structured_outputs)
        params = replace(params, structured_outputs=constraint)
        if chat.tools and chat.tool_choice.mode == "none":
            params = self._without_calls(chat, params, answer_format)
        if not params.ignore_eos and (stops := self._format.tokens(answer_format.stops)):
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *sorted(stops)])
        params = params_for_effort(params, chat.reasoning_effort, self._format)
        markers = self._format.tokens(answer_format.markers)
        return ParamsWithMarkers(**vars(params), markers=markers) if markers else params

    def _without_calls(self, chat: ChatInput, params: SamplingParams, answer_format: AnswerFormat) -> SamplingParams:
        """The prompt still lists the tools, so that its prefix stays cached. So the model must be kept from calling."""
        support = self._format.tools
        if not (calls := support.calls or (None if support.is_native else PLAIN)):
            return params
        openers = dict.fromkeys(self._format.tokens([calls.opener]), -MAX_LOGIT_BIAS)
        params = replace(params, logit_bias=openers | (params.logit_bias or {}) or None)
        if (openers and not calls.bare) or params.structured_outputs or chat.continue_final_message:
            return params
        return replace(params, structured_outputs=forbid_calls(self._format, answer_format, calls))
