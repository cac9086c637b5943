"""How little a hybrid model computes and stores. These engines have the block and chunk sizes that ship."""

from dataclasses import replace
from itertools import takewhile
from operator import eq

import pytest

from asyncllm import AsyncLLM
from tests.chat.templates import real_templates
from tests.engine.helpers import GREEDY, bits, chunks, random_prompt, run, run_all, until_idle
from tests.engine.offload.hybrids import TOKEN_BYTES, start

pytestmark = pytest.mark.usefixtures("certain_hits")

TWO_BLOCKS = 32
THOUGHT_TOKENS = 36  # enough for a snapshot that follows the answer


@pytest.fixture
def name():
    return "like_4b"


@pytest.fixture
def engine(hybrids, name, tmp_path):
    return lambda **args: start(hybrids[name], **{"kv_store": tmp_path.as_uri(), "max_model_len": 8192} | args)


def computed(result):
    return len(result.prompt_token_ids) - result.num_cached_tokens


@pytest.mark.parametrize("name", ["like_4b", "lfm2"])
async def test_a_prompt_again_after_a_restart_computes_at_most_two_blocks(engine, record_property):
    prompts = [random_prompt(length, length) for length in (256, 257, 271, 272, 300, 511, 512, 527, 1000, 2048, 2049)]
    async with engine() as llm:
        first = await run_all(llm, prompts)
    async with engine() as llm:
        again = await run_all(llm, prompts)
    record_property("computed", [*map(computed, again)])
    assert [*map(bits, again)] == [*map(bits, first)]
    assert max(map(computed, again)) <= TWO_BLOCKS


async def test_each_turn_of_a_chat_that_drops_its_thoughts_computes_only_from_where_it_diverges(
    engine, record_property
):
    """The model's own answer stands for its thoughts, which the engine stores and the next prompt leaves out."""
    template, messages = real_templates()["qwen3_5_think"], [{"role": "system", "content": "Answer briefly. " * 6}]
    params, before, extra = replace(GREEDY, max_tokens=THOUGHT_TOKENS), [], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}: " + "why is that so? " * (1 + turn % 4)})
        async with engine(chat_template=template) as llm:
            prompt = await llm.render_chat(messages)
            result = await run(llm, prompt, params)
            text = llm.get_tokenizer().decode(prompt)
        assert text.endswith("<think>\n")
        assert "pondering" not in text
        diverges_at = sum(takewhile(bool, map(eq, before, prompt)))
        assert diverges_at >= len(before) - THOUGHT_TOKENS - len("<think>\n")
        extra.append(diverges_at - result.num_cached_tokens)
        before = prompt + result.outputs[0].token_ids
        answer = f"<think>\npondering {turn}\n</think>\n\n" + "Because it is. " * (1 + turn % 3)
        messages.append({"role": "assistant", "content": answer})
    record_property("extra", extra)
    assert max(extra) <= TWO_BLOCKS
    async with engine(kv_store=None) as llm:
        assert bits(result) == bits(await run(llm, prompt, params))


@pytest.mark.parametrize(("length", "restarts"), [(4096, False), (4096, True), (4300, False), (4300, True)])
async def test_questions_about_one_document(engine, length, restarts, record_property):
    """At 4,300 tokens the document ends far from a chunk's start, and the first question goes on into the next.

    The first two questions begin with the same words, which there reach into another block.
    """
    document = random_prompt(length)
    questions = [random_prompt(count, count) for count in (90, 25, 40, 200, 61)]
    questions[1][:8] = questions[0][:8]
    results = []
    for group in [[one] for one in questions] if restarts else [questions]:
        async with engine(**{} if restarts else {"kv_store": None}) as llm:
            results += [await run(llm, document + question) for question in group]
    async with engine(kv_store=None) as llm:
        assert bits(results[-1]) == bits(await run(llm, document + questions[-1]))
    extra = [computed(result) - len(question) for result, question in zip(results, questions, strict=True)]
    record_property("extra", extra)
    assert computed(results[1]) < length / 3
    assert max(extra[2:]) <= TWO_BLOCKS


async def test_a_prompt_of_32768_tokens_is_stored_in_at_most_2_2_times_its_kv(hybrids, tmp_path, record_property):
    async with AsyncLLM(hybrids["like_4b"], dtype="bfloat16", max_model_len=40000, kv_store=tmp_path.as_uri()) as llm:
        layout = llm._engine.offload.layout
        assert (layout.token_bytes, 4 * layout.state_floats // TOKEN_BYTES) == (TOKEN_BYTES, 1611)
        await run(llm, random_prompt(32768))
        await until_idle(llm)
        assert chunks(llm, "dropped") == 0
    ratio = sum(path.stat().st_size for path in tmp_path.glob("*.chunk")) / (32768 * TOKEN_BYTES)
    record_property("ratio", ratio)
    assert 1.5 < ratio <= 2.2
