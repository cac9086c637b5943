"""From a conversation to events, with no HTTP and no API's request."""

from dataclasses import replace

import pytest

from asyncllm import AsyncLLM, SamplingParams, VLLMValidationError
from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.events import Finish, ToolCallStart
from asyncllm.chat.input import ChatInput
from asyncllm.chat.planner import ChatPlanner
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.config import ToolChoice
from asyncllm.chat.tools.parser import AnswerParser
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.types.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.chat.collect import collect
from tests.chat.tools.models import THINKERS
from tests.chat.tools.test_server import HERMES_TEXT, TOOLS, ZURICH

FAMILY = THINKERS["special"]
CHAT = ChatInput(messages=[{"role": "user", "content": "Is it cold?"}], tools=TOOLS)
PARAMS = SamplingParams(max_tokens=300, temperature=0, output_kind=RequestOutputKind.DELTA)


@pytest.fixture
async def llm(tmp_path):
    async with AsyncLLM(str(FAMILY.write(tmp_path))) as llm:
        yield llm


def planner_of(llm):
    return ChatPlanner(ChatEncoder(PromptEncoder(llm.tokenizer, llm.max_model_len), ChatFormat(llm.tokenizer)))


async def events_of(llm, plan):
    parser = AnswerParser(plan.answer_format)
    return [event async for output in llm.generate(plan.prompt, plan.params) for event in parser.read(*output.outputs)]


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
async def test_a_chat_with_tools_gives_reasoning_text_calls_and_a_finish(llm, kind):
    plan = await planner_of(llm).plan(CHAT, replace(PARAMS, output_kind=kind))
    assert plan.prompt["prompt_token_ids"] == await llm.render_chat(CHAT.messages, tools=TOOLS)

    script = FAMILY.saying(f"<think>Look it up.</think>One moment.\n{HERMES_TEXT}")["structured_outputs"]
    plan = plan._replace(params=replace(plan.params, structured_outputs=StructuredOutputsParams(**script)))
    *events, finish = await events_of(llm, plan)
    assert collect(events) == ("Look it up.", "One moment.", [("weather", ZURICH), ("time", "{}")])
    assert len({event.id for event in events if isinstance(event, ToolCallStart)}) == 2
    assert finish == Finish("tool_calls")

    *events, finish = await events_of(llm, plan._replace(params=replace(plan.params, max_tokens=3)))
    assert (collect(events), finish) == (("Lo", "", []), Finish("length"))


async def test_a_named_tool_is_called_once(llm):
    chat = replace(CHAT, tool_choice=ToolChoice("named", ("time",)), reasoning_effort="none")
    closing = dict.fromkeys(llm.tokenizer.encode("}"), 100)  # or the random model pads the JSON with spaces
    *events, finish = await events_of(llm, await planner_of(llm).plan(chat, replace(PARAMS, logit_bias=closing)))
    assert (collect(events), finish) == (("", "", [("time", "{}")]), Finish("tool_calls"))


@pytest.mark.parametrize("choice", [ToolChoice("named", ("date",)), ToolChoice("required", ())])
async def test_a_choice_that_no_tool_meets_is_refused(llm, choice):
    with pytest.raises(VLLMValidationError) as raised:
        await planner_of(llm).plan(replace(CHAT, tool_choice=choice), PARAMS)
    assert raised.value.parameter == "tool_choice"
