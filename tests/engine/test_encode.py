import asyncio
import json
from functools import partial

import pytest
import torch

from asyncllm import AsyncLLM, PoolingParams, VLLMValidationError
from tests.engine.helpers import metric
from tests.families import write_family
from tests.oracle import finish, load_transformers, random_prompt
from tests.tiny_models import write_tiny_llama

PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 1, 40, 77])]


async def encode(llm, prompt, **params):
    (output,) = [one async for one in llm.encode({"prompt_token_ids": prompt}, PoolingParams(**params))]
    return output


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "gpt2"])
async def test_embeddings_agree_with_transformers(tmp_path, name):
    folder = write_family(tmp_path, name)
    with torch.no_grad():
        states = load_transformers(folder).base_model(torch.tensor(PROMPTS[:1])).last_hidden_state[0]
    unit = torch.nn.functional.normalize
    cases = [
        ({}, unit(states[-1], dim=0)),
        ({"pooling_type": "MEAN", "use_activation": False}, states.mean(0)),
        ({"pooling_type": "MEAN", "dimensions": 10}, unit(states.mean(0)[:10], dim=0)),
    ]
    async with AsyncLLM(str(folder), device="cpu") as llm:
        for params, expected in cases:
            torch.testing.assert_close(
                (await encode(llm, PROMPTS[0], **params)).outputs.data, expected, atol=2e-5, rtol=0
            )


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN"])
async def test_the_same_bits_alone_cached_or_chunked_among_streams_that_preempt(tiny_model, pooling_type):
    async with AsyncLLM(tiny_model, device="cpu") as llm:
        alone = [(await encode(llm, prompt, pooling_type=pooling_type)).outputs.data for prompt in PROMPTS]
        again = await encode(llm, PROMPTS[0], pooling_type=pooling_type)
    assert again.num_cached_tokens == (288 if pooling_type == "LAST" else 0)
    assert torch.equal(again.outputs.data, alone[0])

    # The stream outgrows its one block while the first prompt, which has all the others, is half done.
    async with AsyncLLM(tiny_model, device="cpu", max_num_batched_tokens=13, num_gpu_blocks_override=20) as llm:
        _, *together = await asyncio.gather(
            finish(llm, PROMPTS[3][:8], max_tokens=30),
            *(encode(llm, prompt, pooling_type=pooling_type) for prompt in PROMPTS),
        )
        assert llm._core.scheduler.preemptions
    assert all(torch.equal(output.outputs.data, one) for output, one in zip(together, alone, strict=True))


@pytest.mark.parametrize("params", [{"pooling_type": "ALL"}, {"dimensions": 0}, {"dimensions": 65}, {"task": "score"}])
async def test_bad_params_are_named(tiny_model, params):
    async with AsyncLLM(tiny_model) as llm:
        with pytest.raises(ValueError, match=next(iter(params))):
            await encode(llm, [5], **params)


async def test_an_embedding_runs_no_head_and_generates_nothing_even_beside_a_stream(tiny_model):
    async with AsyncLLM(tiny_model, device="cpu") as llm:
        alone = await finish(llm, PROMPTS[3], max_tokens=3)
        logits = llm._core._executor.runner._sampler._first_rows(llm._core.scheduler._limits.logit_rows)[0].fill_(7)
        pooled = (encode(llm, PROMPTS[2], pooling_type=name) for name in ("MEAN", "LAST"))
        *_, beside = await asyncio.gather(*pooled, finish(llm, PROMPTS[3], max_tokens=3))
        assert beside.outputs == alone.outputs
        assert (logits != 7).any(1).nonzero().tolist() == [[0]]
        assert metric(llm, "vllm:generation_tokens_total") == 6
        assert metric(llm, "vllm:prompt_tokens_total") == 2 * (77 + 40)
        for name in ("request_generation_tokens", "time_to_first_token_seconds", "request_params_n"):
            assert metric(llm, f"vllm:{name}_count") == 2


def with_modules(folder, mode, *kinds):
    """The files that sentence-transformers adds to a checkpoint."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in kinds}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (write_tiny_llama(folder) / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": mode}))
    return str(folder)


@pytest.mark.parametrize("kinds", [(), ("Normalize",)])
async def test_the_checkpoints_pooling_is_the_default(tmp_path, kinds):
    folder = with_modules(tmp_path, "mean", *kinds)
    with torch.no_grad():
        states = load_transformers(folder).base_model(torch.tensor(PROMPTS[2:3])).last_hidden_state[0]
    unit = partial(torch.nn.functional.normalize, dim=0)
    cases = [
        ({}, unit(states.mean(0)) if kinds else states.mean(0)),
        ({"pooling_type": "LAST", "use_activation": not kinds}, states[-1] if kinds else unit(states[-1])),
    ]
    async with AsyncLLM(folder, device="cpu", dtype="float32") as llm:
        for params, expected in cases:
            vector = (await encode(llm, PROMPTS[2], **params)).outputs.data
            torch.testing.assert_close(vector, expected, atol=2e-5, rtol=0)


async def test_a_module_that_we_lack_refuses_embeddings_only(tmp_path):
    async with AsyncLLM(with_modules(tmp_path, "mean", "Dense")) as llm:
        with pytest.raises(VLLMValidationError, match="Dense"):
            await encode(llm, [5], pooling_type="LAST")
        assert [output async for output in llm.generate([5])][-1].finished
