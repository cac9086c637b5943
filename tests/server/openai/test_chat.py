from asyncllm import SamplingParams
from tests.server.conftest import serving
from tests.text.conftest import write_sentencepiece_tokenizer
from tests.tiny_models import write_tiny_llama

HELLO = [{"role": "user", "content": "Hello"}]


async def chat(served, messages=HELLO, stream=False, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    return await served.client.chat.completions.create(
        model="tiny", messages=messages, stream=stream, extra_body=fields
    )


async def test_the_real_model_answers_through_the_official_client(real_model):
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
    async with serving(real_model) as served:
        whole = await chat(served, messages, max_tokens=None, stop=".")
        options = {"model": "tiny", "messages": messages, "temperature": 0, "stop": "."}
        async with served.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            assembled = await stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    for response in (whole, assembled):
        (choice,) = response.choices
        assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
        assert choice.message.content == whole.choices[0].message.content
        assert response.usage.total_tokens == whole.usage.total_tokens


async def test_each_streamed_choice_has_one_role_and_one_finish_reason(served):
    fields = {"n": 2, "temperature": 1, "seed": 3, "ignore_eos": True, "max_completion_tokens": 20}
    whole = await chat(served, **fields)
    chunks = [chunk async for chunk in await chat(served, stream=True, **fields)]
    assert (whole.object, whole.usage.completion_tokens) == ("chat.completion", 40)
    assert {(chunk.object, chunk.id) for chunk in chunks} == {("chat.completion.chunk", chunks[0].id)}
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


async def test_logprobs_list_the_best_tokens_whichever_was_drawn(served):
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 0, "ignore_eos": True}
    response = await chat(served, **fields, prompt_logprobs=1, skip_special_tokens=False)
    content = response.choices[0].logprobs.content
    assert (
        bytes(byte for entry in content for byte in entry.bytes).decode(errors="replace")
        == response.choices[0].message.content
    )
    for entry in content:
        best = [top.logprob for top in entry.top_logprobs]
        assert best == sorted(best, reverse=True)
        assert len(best) == 3
    assert any(entry.logprob < entry.top_logprobs[-1].logprob for entry in content)
    assert len(response.prompt_logprobs) == response.usage.prompt_tokens
    chunks = [chunk async for chunk in await chat(served, stream=True, **fields)]
    assert [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content] == [
        e.token for e in content
    ]


async def test_http_and_python_build_the_same_prompt_with_one_bos(tmp_path):
    template = "{{ bos_token }}{{ mood }}{{ messages[0].content }}</s>{% if add_generation_prompt %}c{% endif %}"
    write_sentencepiece_tokenizer(write_tiny_llama(tmp_path, vocab_size=272), chat_template=template)
    messages = [{"role": "user", "content": "a"}]
    async with serving(tmp_path) as served:

        async def prompt(**fields):
            ids = (await chat(served, messages, return_token_ids=True, **fields)).prompt_token_ids
            return served.llm.get_tokenizer().decode(ids).replace(" ", "")

        *_, direct = [output async for output in served.llm.chat(messages, SamplingParams(max_tokens=1))]
        assert (await chat(served, messages, return_token_ids=True)).prompt_token_ids == direct.prompt_token_ids
        assert await prompt() == "<s>a</s>c"
        assert await prompt(add_special_tokens=True) == "<s><s>a</s>c"
        assert await prompt(add_generation_prompt=False, chat_template_kwargs={"mood": "b"}) == "<s>ba</s>"
        assert await prompt(continue_final_message=True) == "<s>a"
