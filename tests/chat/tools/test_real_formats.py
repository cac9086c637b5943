"""Whole requests to a tiny model that has a real template, and that family's markers as tokens."""

import pytest

from tests.chat.templates import real_templates
from tests.chat.tools.models import Family
from tests.chat.tools.test_server import CITY, END, ZURICH, chat, check_calls, favouring, summary
from tests.server.conftest import serving

CITY_IN_PLACE = CITY | {"properties": {"city": {"type": "string", "description": "A", **CITY["$defs"]["city"]}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "B", "parameters": CITY_IN_PLACE}}]
HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
TAGS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<think>", "</think>")
GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>")


@pytest.mark.parametrize(
    ("name", "tokens", "special"),
    [("glm4_7", TAGS, False), ("gemma4_v5", GEMMA, True), ("deepseekv4_1_flash", ("｜DSML｜", *TAGS[-2:]), True)],
)
async def test_a_forced_call_comes_back_as_json(name, tokens, special, tmp_path):
    async with serving(Family(real_templates()[name], tokens, special).write(tmp_path, 4096)) as served:
        choice = await chat(
            served, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, reasoning_effort="none"
        )
        check_calls(choice)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


async def test_gemma_thinks_calls_and_stops_where_the_result_goes(tmp_path):
    family = Family(real_templates()["gemma4_v5"], GEMMA)
    async with serving(family.write(tmp_path, 4096)) as served:
        biases = {family.token("<|tool_response>"): 100}
        assert summary(await chat(served, tools=TOOLS, logit_bias=biases)) == (None, "", [], "stop")
        thinks = favouring(served, **{"<|channel>": 100, "x": 90, "<channel|>": 80})
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "frequency_penalty": 2}
        choice = await chat(served, tools=TOOLS, logit_bias=thinks, **fields)
        assert set(choice.message.reasoning) == {"x"}
        check_calls(choice)


async def test_harmony_has_a_header_on_every_answer_and_stops_at_a_call(tmp_path):
    family = Family(real_templates()["gptoss"], HARMONY)
    async with serving(family.write(tmp_path, 4096)) as served:
        # Only Harmony's own tokens can end these answers. "f" and "c" choose the channels final and commentary.
        ends = {END: -100, family.token("<|call|>"): 100}
        calls = favouring(served, c=50, Z=50)
        choice = await chat(served, tools=TOOLS, tool_choice="required", logit_bias=ends | calls)
        assert (choice.message.tool_calls[0].function.arguments.replace(" ", ""), choice.finish_reason) == (
            ZURICH.replace(" ", ""),
            "tool_calls",
        )
        assert choice.stop_reason == family.token("<|call|>")
        replies = {"logit_bias": ends | favouring(served, c=60, f=50), "reasoning_effort": "none"}
        assert summary(await chat(served, structured_outputs={"choice": ["yes"]}, **replies)) == (
            None,
            "yes",
            [],
            "stop",
        )
        assert summary(await chat(served, tools=TOOLS, tool_choice="none", **replies)) == (None, "", [], "stop")
