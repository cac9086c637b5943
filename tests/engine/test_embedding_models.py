"""Checkpoints and inputs that can be embedded, but leave no way to generate."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, StartupError, VLLMValidationError
from tests.engine.test_encode import encode
from tests.families import write_family
from tests.oracle import finish, load_transformers, random_prompt
from tests.server.conftest import serving


def last_state(reference, prompt):
    with torch.no_grad():
        return torch.nn.functional.normalize(reference(torch.tensor([prompt])).last_hidden_state[0, -1], dim=0)


async def test_an_untied_checkpoint_without_a_head_embeds_and_refuses_to_generate(tmp_path):
    folder, prompt = write_family(tmp_path, "qwen3"), random_prompt(0, 40)
    config, decoder = (folder / "config.json").read_text(), load_transformers(folder).model
    decoder.save_pretrained(folder)
    (folder / "config.json").write_text(config)  # Qwen3-Embedding-8B still calls itself Qwen3ForCausalLM
    assert not json.loads(config).get("tie_word_embeddings")
    async with serving(str(folder), device="cpu") as served:
        vector = (await served.http.post("/v1/embeddings", json={"input": prompt})).json()["data"][0]["embedding"]
        torch.testing.assert_close(torch.tensor(vector), last_state(decoder, prompt), atol=2e-5, rtol=0)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
        for route, body in {
            "completions": {"prompt": "Hi", "echo": True, "max_tokens": 0},
            "chat/completions": chat,
            "messages": chat | {"max_tokens": 4},
            "responses": {"input": "Hi", "stream": True},
        }.items():
            response = await served.http.post(f"/v1/{route}", json=body)
            assert (response.status_code, "has no lm_head" in response.text) == (400, True)


def test_a_language_model_that_has_lost_its_head_is_refused(tmp_path):
    file = write_family(tmp_path, "qwen3") / "model.safetensors"
    save_file({key: one.clone() for key, one in load_file(file).items() if key != "lm_head.weight"}, file)
    with pytest.raises(StartupError, match=r"lm_head\.weight is missing"):
        AsyncLLM(str(tmp_path))


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
async def test_an_input_may_fill_the_models_positions_and_the_kv_pool(tmp_path, name):
    folder, prompt = write_family(tmp_path, name), random_prompt(0, 512)
    expected = last_state(load_transformers(folder).base_model, prompt)
    async with AsyncLLM(str(folder), device="cpu", max_num_seqs=1, num_gpu_blocks_override=32) as llm:
        for cached in (0, 496):
            output = await encode(llm, prompt)
            torch.testing.assert_close(output.outputs.data, expected, atol=2e-5, rtol=0)
            assert output.num_cached_tokens == cached
        assert await encode(llm, prompt, pooling_type="MEAN")
        with pytest.raises(VLLMValidationError, match=r"513 tokens.* is 512 tokens$"):
            await encode(llm, [*prompt, 5])
        with pytest.raises(VLLMValidationError, match="the answer needs at least 1"):
            await finish(llm, prompt)


async def test_truncating_to_the_context_fills_it(tiny_model):
    async with serving(tiny_model, max_model_len=32) as served:
        response = await served.http.post("/v1/embeddings", json={"input": "a" * 50, "truncate_prompt_tokens": -1})
    assert response.json()["usage"]["prompt_tokens"] == 32
