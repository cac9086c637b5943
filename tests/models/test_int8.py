import math
import pydoc_data.topics

import pytest

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.text.tokenizer import Tokenizer
from tests.engine.helpers import SEEDED, bits, random_prompt, run, run_all
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, mean_error, run_together
from tests.servers import CLOSED_ADDRESS

INT8 = {"device": "cpu", "quantization": "int8"}


def test_the_real_model_stays_close_to_transformers(real_model):
    folder = find_folder(real_model)
    prompt = Tokenizer.load(folder, None).encode(pydoc_data.topics.topics["assignment"])[:400]
    outputs = [
        run_together(real_model, [prompt], args, max_tokens=1, **params)[0]
        for args, params in [(INT8, WHOLE_ROWS), ({}, {"prompt_logprobs": 0})]
    ]
    quantized, plain = (
        math.fsum(scores[token].logprob for token, scores in zip(prompt[1:], output.prompt_logprobs[1:], strict=True))
        for output in outputs
    )
    assert 0 < abs(math.exp((plain - quantized) / len(prompt)) - 1) < 0.01
    reference = load_transformers(folder)
    assert max_error(reference, outputs[0]) < 2.5
    assert mean_error(reference, outputs[0]) < 0.08


async def test_same_bits_alone_batched_and_chunked(tiny_model):
    prompts = [random_prompt(length, seed=length) for length in (100, 1, 17, 64)]
    async with AsyncLLM(tiny_model, enable_prefix_caching=False, **INT8) as llm:
        assert llm.exact
        alone = [bits(await run(llm, prompt, SEEDED)) for prompt in prompts]
    async with AsyncLLM(tiny_model, max_num_batched_tokens=29, **INT8) as llm:
        assert [bits(result) for result in await run_all(llm, prompts, SEEDED)] == alone


async def test_its_stored_chunks_are_its_own(tiny_model, tmp_path, certain_hits):
    results = []
    for args in ({}, INT8, INT8, {}):
        async with AsyncLLM(tiny_model, kv_store=tmp_path.as_uri(), kv_chunk_size=32, **args) as llm:
            results.append(await run(llm, random_prompt(70), SEEDED))
    assert [result.num_cached_tokens for result in results] == [0, 0, 64, 64]
    assert bits(results[0]) == bits(results[3]) != bits(results[1]) == bits(results[2])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"quantization": "awq"}, "quantization is 'awq', but the checkpoint is not quantized"),
        (
            {"kv_store": f"lm://{CLOSED_ADDRESS}", "kv_share_with_vllm": True, "kv_hash_algorithm": "sha256_cbor"},
            "can't share KV with vLLM when the weights are int8",
        ),
    ],
)
def test_refusals(tiny_model, args, message):
    with pytest.raises(StartupError, match=message):
        AsyncLLM(tiny_model, **INT8 | args)
