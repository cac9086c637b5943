import asyncio
import json

import jsonschema
import openai
import pydantic
import pytest

from asyncllm import AsyncLLM, SamplingParams
from tests.engine.helpers import outputs
from tests.server.conftest import serving
from tests.structured.conftest import held_to
from tests.structured.schemas import random_schema

CHAT = [{"role": "user", "content": "Invent a person. Answer in JSON."}]


async def answer(llm, params, chat=CHAT):
    return (await outputs(llm.chat(chat, params)))[-1].outputs[0]


async def test_all_of_200_answers_that_finish_are_valid(real_model):
    schemas = [random_schema(seed // 2) for seed in range(200)]
    async with AsyncLLM(real_model) as llm:
        chat = [{"role": "user", "content": "Person in JSON"}]  # all but its last token fills blocks, which all share
        await answer(llm, SamplingParams(max_tokens=1), chat)
        brief = dict.fromkeys(llm.tokenizer.convert_tokens_to_ids(['"', '",', '"}', "}", "]"]), 5)
        params = [
            held_to({"json": schema}, seed=seed, temperature=seed % 2, max_tokens=50, logit_bias=brief)
            for seed, schema in enumerate(schemas)
        ]
        results = await asyncio.gather(*(answer(llm, one, chat) for one in params))
    finished = [(one.text, schema) for one, schema in zip(results, schemas, strict=True) if one.finish_reason == "stop"]
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(finished) >= 170


async def test_a_bad_word_is_avoided_with_or_without_its_space(real_model):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    async with AsyncLLM(real_model) as llm:
        free, banned = [
            await answer(llm, SamplingParams(temperature=0, max_tokens=10, bad_words=words), chat)
            for words in ([], ["Paris"])
        ]
    assert " Paris" in free.text
    assert "Paris" not in banned.text


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    pet: Pet | None


async def test_the_openai_client(real_model):
    async with serving(real_model) as served:
        chats, ask = served.client.chat.completions, {"model": "tiny", "messages": CHAT, "temperature": 0}
        parsed = await chats.parse(**ask, response_format=Person, max_tokens=80)
        assert isinstance(parsed.choices[0].message.parsed, Person)

        async with chats.stream(**ask, response_format=Person, max_tokens=80) as stream:
            streamed = await stream.get_final_completion()
        assert streamed.choices[0].message.parsed == parsed.choices[0].message.parsed

        closing = {str(served.llm.tokenizer.convert_tokens_to_ids("}")): 100}
        any_object = await chats.create(**ask, response_format={"type": "json_object"}, logit_bias=closing)
        assert isinstance(json.loads(any_object.choices[0].message.content), dict)

        choice = {"structured_outputs": {"choice": ["tea", "coffee"]}, "bad_words": ["zebra"]}
        completion = await served.client.completions.create(model="tiny", prompt="I drink", extra_body=choice)
        assert completion.choices[0].text in ("tea", "coffee")

        unsupported = {"type": "array", "uniqueItems": True}
        for field, value, cause in [
            ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "schema": unsupported}}, "unique"),
            ("structured_outputs", {"json": unsupported}, "unique"),
            ("structured_outputs", {"regex": "("}, "unclosed"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause) as raised:
                await chats.create(**ask, stream=True, extra_body={field: value})
            assert raised.value.param == field
