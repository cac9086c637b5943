"""Tools on real weights whose template ignores them, so that the system message describes them."""

import json

import pytest
from huggingface_hub import snapshot_download
from openai import OpenAI

from tests.servers import EngineServer

pytestmark = pytest.mark.timeout(900)


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"properties": properties, "required": list(types), "type": "object"}  # in the order of pydantic
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city="string"),
    tool("get_stock_price", "Get the latest price of a share.", ticker="string"),
    tool("shop.find_order", "Look up the status of an order.", order_id="integer"),
]


@pytest.fixture(scope="module")
def server():
    model = snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=["*.json", "model.safetensors"])
    with EngineServer(model, "--served-model-name", "smol", "--kv-cache-memory-bytes", 2**30) as server:
        yield server


@pytest.fixture
def ask(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="key") as client:

        def ask(messages, **options):
            options |= {"tools": TOOLS, "temperature": 0, "max_tokens": 48, "extra_body": {"return_token_ids": True}}
            response = client.chat.completions.create(model="smol", messages=messages, **options)
            return response.choices[0].message, response.prompt_token_ids

        yield ask


@pytest.mark.parametrize(
    ("question", "name", "arguments", "result", "fact"),
    [
        ("What is the weather in Lisbon?", "get_weather", {"city": "Lisbon"}, "17 degrees and cloudy", "17"),
        ("What does one AAPL share cost?", "get_stock_price", {"ticker": "AAPL"}, '{"usd": 231}', "231"),
        ("Where is my order 4512?", "shop.find_order", {"order_id": 4512}, "It arrives on Friday", "Friday"),
    ],
)
def test_the_right_tool_is_called_and_its_result_is_answered(ask, question, name, arguments, result, fact):
    messages = [{"role": "user", "content": question}]
    asked, first_prompt = ask(messages)
    (call,) = asked.tool_calls
    assert (asked.content, call.function.name, json.loads(call.function.arguments)) == (None, name, arguments)
    reply, second_prompt = ask([*messages, asked, {"role": "tool", "tool_call_id": call.id, "content": result}])
    assert not reply.tool_calls
    assert fact in reply.content
    assert second_prompt[: len(first_prompt)] == first_prompt


@pytest.mark.parametrize(("question", "fact"), [("Who wrote Hamlet?", "Shakespeare"), ("Hello!", "Hello")])
def test_a_question_that_no_tool_fits_is_answered_in_text(ask, question, fact):
    reply, _ = ask([{"role": "user", "content": question}])
    assert not reply.tool_calls
    assert fact in reply.content


def test_with_no_choice_of_tool_there_is_no_markup(ask):
    reply, _ = ask([{"role": "user", "content": "What is the weather in Lisbon?"}], tool_choice="none")
    assert not reply.tool_calls
    assert reply.content.strip()
    assert not {"<", "{"} & set(reply.content)
