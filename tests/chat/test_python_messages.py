"""Python's `chat` parses its answers as the server does."""

import pytest

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams, StartupError, StructuredOutputsParams
from tests.chat.tools.models import FAMILIES, THINKERS
from tests.engine.helpers import outputs
from tests.server.conftest import serving

ASK = [{"role": "user", "content": "Where?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Bern", "Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": CITY}}]
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "visit"}}}


def without_ids(message):
    return message | {"tool_calls": [call | {"id": None} for call in message["tool_calls"]]}


@pytest.mark.parametrize("kind", RequestOutputKind)
async def test_calls_are_those_of_http_in_each_kind_of_output(tmp_path, kind):
    async with serving(FAMILIES["hermes"].write(tmp_path)) as served:
        body = {"messages": ASK, "n": 2, "seed": 1, **NAMED}
        choices = (await served.http.post("/v1/chat/completions", json=body)).json()["choices"]
        params = SamplingParams(n=2, seed=1, max_tokens=None, output_kind=kind)
        answers = [one for output in await outputs(served.llm.chat(ASK, params, **NAMED)) for one in output.outputs]
        for choice in choices:
            messages = [one.message for one in answers if one.index == choice["index"]]
            if kind is RequestOutputKind.DELTA:
                parts = [call["function"] for message in messages for call in message.get("tool_calls", ())]
                joined = {key: "".join(part.get(key, "") for part in parts) for key in ("name", "arguments")}
                assert joined == choice["message"]["tool_calls"][0]["function"]
            else:
                assert without_ids(messages[-1]) == without_ids(choice["message"])
                result = {"role": "tool", "content": "Done", "tool_call_id": messages[-1]["tool_calls"][0]["id"]}
                assert "Done" in served.llm.tokenizer.decode(await served.llm.render_chat([*ASK, messages[-1], result]))


async def test_reasoning_is_split_from_the_content(tmp_path):
    async with AsyncLLM(str(THINKERS["special"].write(tmp_path))) as llm:
        closer = llm.tokenizer.convert_tokens_to_ids("</think>")
        yes = StructuredOutputsParams(choice=["yes"])
        params = SamplingParams(max_tokens=3000, seed=0, structured_outputs=yes, logit_bias={closer: 2})
        (answer,) = (await outputs(llm.chat(ASK, params, open=True, reasoning_effort="low")))[-1].outputs
        assert (await outputs(llm.chat(ASK, params, open=True)))[-1].outputs[0].text == "yes"
    assert answer.message["content"] == "yes"
    assert answer.text.startswith(answer.message["reasoning"] + "</think>")


async def test_calls_in_an_unknown_format_stay_text_until_a_parser_is_named(tiny_model):
    template, params = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}",
        SamplingParams(max_tokens=2),
    )
    async with AsyncLLM(tiny_model, chat_template=template) as llm:
        with pytest.warns(UserWarning, match="format for calls is not known"):
            (answer,) = (await outputs(llm.chat(ASK, params, tools=TOOLS)))[-1].outputs
        assert answer.message["content"] == answer.text
    call = StructuredOutputsParams(choice=['<tool_call>\n{"name": "visit", "arguments": {}}\n</tool_call>'])
    async with AsyncLLM(tiny_model, chat_template=template, tool_call_parser="hermes") as llm:
        params = SamplingParams(max_tokens=99, structured_outputs=call)
        (answer,) = (await outputs(llm.chat(ASK, params, tools=TOOLS)))[-1].outputs
        assert answer.message["tool_calls"][0]["function"] == {"name": "visit", "arguments": "{}"}
    with pytest.raises(StartupError, match="tool-call-parser must be one of"):
        AsyncLLM(tiny_model, tool_call_parser="unheard")
