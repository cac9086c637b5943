"""`default_chat_template_kwargs` and `disable_fastapi_docs`."""

import pytest

from asyncllm import StartupError
from asyncllm.server import create_app
from tests.server.conftest import serving

TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{% endfor %}"
    "{{ mood }}|{{ 'think' if enable_thinking else 'answer' }}|{{ reasoning_effort }}"
)
MESSAGES = [{"role": "user", "content": "Hi "}]


async def test_every_api_gets_the_templates_defaults_and_a_request_wins(tiny_model):
    options = {"default_chat_template_kwargs": '{"mood": "glad", "enable_thinking": true, "reasoning_effort": "high"}'}
    async with serving(tiny_model, options, chat_template=TEMPLATE) as served:

        async def post(route, **body):
            response = await served.http.post(route, json={"model": "tiny", **body})
            assert response.status_code == 200, response.text
            return response.json()

        async def prompt(**body):
            answer = await post("/v1/chat/completions", messages=MESSAGES, max_tokens=1, return_token_ids=True, **body)
            return served.llm.tokenizer.decode(answer["prompt_token_ids"])

        assert await prompt() == (text := "Hi glad|think|high")
        assert await prompt(chat_template_kwargs={"mood": "sad"}) == "Hi sad|think|high"
        assert await prompt(reasoning_effort="none") == "Hi glad|answer|none"
        assert (await post("/tokenize", messages=MESSAGES))["count"] == len(text)
        assert (await post("/v1/messages/count_tokens", messages=MESSAGES))["input_tokens"] == len(text)
        assert (await post("/v1/responses", input=MESSAGES, max_output_tokens=1))["usage"]["input_tokens"] == len(text)
        for bad, cause in (({"messages": []}, "variables of the template only"), ("{", "a JSON object")):
            with pytest.raises(StartupError, match=f"default_chat_template_kwargs must be {cause}"):
                create_app(served.llm, default_chat_template_kwargs=bad)


@pytest.mark.parametrize(("disabled", "status"), [(False, 200), (True, 404)])
async def test_the_docs_can_be_left_out(tiny_model, disabled, status):
    async with serving(tiny_model, {"disable_fastapi_docs": disabled}) as served:
        assert [(await served.http.get(path)).status_code for path in ("/docs", "/openapi.json")] == [status] * 2
