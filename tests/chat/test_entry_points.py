"""Python, /v1/chat/completions and /tokenize make one prompt of one chat."""

from dataclasses import fields

import pytest

from asyncllm import AsyncLLM, SamplingParams, VLLMValidationError
from tests.chat.templates import calls, markers, result, said, tool
from tests.chat.test_prompt import ALTERNATING, ANY_ROLE, THREE_ROLES
from tests.chat.tools.models import FAMILIES, THINKERS
from tests.server.conftest import serving

ASK = [said("user")]
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    "template", [ALTERNATING, THREE_ROLES, FAMILIES["hermes"].template], ids=["alternating", "three roles", "hermes"]
)
async def test_every_part_arrives_by_every_way_in(tiny_model, template):
    messages = [said("developer"), *ASK, calls(1, 2, content="zzbeside1"), result(1), result(2)]
    body = {"messages": messages, "tools": [tool(1)]}
    async with serving(tiny_model, chat_template=template) as served:
        ids = await served.llm.render_chat(**body)
        (output,) = [one async for one in served.llm.chat(**body, sampling_params=SamplingParams(max_tokens=1))]
        answer = await served.http.post(CHAT, json=body | {"max_tokens": 1, "return_token_ids": True})
        counted = await served.http.post("/tokenize", json=body)
        assert ids == output.prompt_token_ids == answer.json()["prompt_token_ids"] == counted.json()["tokens"]
        prompt = served.llm.tokenizer.decode(ids)
        assert set(markers(prompt)) == set(markers(body))
        assert '{"zzkey1": "zzvalue1"}' in prompt

        for route in (CHAT, "/tokenize"):
            refused = await served.http.post(route, json=body | {"documents": [{"text": "A"}]})
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "documents")


async def test_a_sampling_parameter_is_not_taken_for_an_option_of_the_template(tiny_model):
    async with AsyncLLM(tiny_model, chat_template="{{ seed }}" + ANY_ROLE) as llm:
        for name in [*(field.name for field in fields(SamplingParams)), "max_completion_tokens", "response_format"]:
            with pytest.raises(VLLMValidationError, match=r"SamplingParams\(") as raised:
                await anext(llm.chat(ASK, **{name: 2}))
            assert raised.value.parameter == name
        assert await llm.render_chat(ASK, mood="calm", handle=object()) == await llm.render_chat(ASK)
        assert llm.tokenizer.decode(await llm.render_chat(ASK, chat_template_kwargs={"seed": 7})) == "7<user>zzuser1"


@pytest.mark.parametrize("kind", THINKERS)
async def test_with_no_effort_a_model_that_wants_to_think_cannot(kind, tmp_path):
    """Its template here has no switch, so only the ban stands in the way."""
    family = THINKERS[kind]._replace(template="{% for m in messages %}{{ m.content }}{% endfor %}{# <think> #}")
    async with serving(family.write(tmp_path)) as served:
        opener = served.llm.tokenizer.encode("<think>")
        # The penalty moves it on from each token of the marker to the next.
        eager = {"logit_bias": {token: 100 - 8 * at for at, token in enumerate(opener)}, "repetition_penalty": 100}
        eager |= {"max_tokens": len(opener), "temperature": 0}
        chat = [{"role": "user", "content": "a"}]

        async def drawn(**effort):
            body = {"messages": chat, "return_token_ids": True} | eager | effort
            (choice,) = (await served.http.post(CHAT, json=body)).json()["choices"]
            *_, output = [one async for one in served.llm.chat(chat, params, **effort)]
            assert output.outputs[0].token_ids == choice["token_ids"]
            return choice["token_ids"]

        params = SamplingParams(**eager)
        assert await drawn(reasoning_effort="none") != opener
        assert await drawn() == await drawn(reasoning_effort="low") == opener


async def test_with_no_effort_an_opened_thought_is_closed_and_the_answer_is_content(tmp_path):
    async with serving(THINKERS["special"].write(tmp_path)) as served:
        body = {"messages": ASK, "chat_template_kwargs": {"open": True}, "reasoning_effort": "none"}
        yes = {"structured_outputs": {"choice": ["yes"]}, "return_token_ids": True}
        answer = (await served.http.post(CHAT, json=body | yes)).json()
        assert answer["choices"][0]["message"] == {"role": "assistant", "content": "yes"}
        assert served.llm.tokenizer.decode(answer["prompt_token_ids"]).endswith("<think>\n\n</think>\n\n")
        assert (await served.http.post("/tokenize", json=body)).json()["tokens"] == answer["prompt_token_ids"]
