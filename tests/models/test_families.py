import json

import pytest
import torch
from safetensors.torch import load_file

from asyncllm.models.config import ModelConfig
from asyncllm.models.folder import find_folder
from tests.families import CONFIGS, write_family
from tests.models.test_against_transformers import rewrite_weights
from tests.oracle import load_transformers, mean_error, random_prompt, run_together, scored_tokens

CPU = {"device": "cpu"}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 40, 77])]


def scores(folder, prompts=PROMPTS, **engine_args):
    return [scored_tokens(output) for output in run_together(folder, prompts, CPU | engine_args)]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("backend", "respelt"), [("auto", False), ("auto", True), ("reference", False)])
def test_logprobs_agree_with_transformers(tmp_path, name, backend, respelt):
    folder = write_family(tmp_path, name, respelt=respelt)
    (output,) = run_together(folder, PROMPTS[:1], CPU | {"backend": backend}, prompt_logprobs=0)
    assert mean_error(load_transformers(folder), output) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_bits_alone_chunked_preempted_and_from_a_store(tmp_path, name):
    folder = write_family(tmp_path, name, torch.bfloat16)
    expected, store = scores(folder, max_num_seqs=1), {"kv_store": (tmp_path / "kv").as_uri(), "kv_chunk_size": 32}
    assert scores(folder, max_num_batched_tokens=23, num_gpu_blocks_override=22, **store) == expected
    (warm,) = run_together(folder, PROMPTS[:1], CPU | store)
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (288, expected[0])


def test_longrope_takes_its_short_factors_for_a_short_context_and_keys_the_kv_by_them(tmp_path):
    folder = write_family(tmp_path, "phi4 mini")
    (output,) = run_together(folder, [PROMPTS[0][:20]], CPU | {"max_model_len": 32}, prompt_logprobs=0)
    assert mean_error(load_transformers(folder), output) < 1e-4
    describe = ModelConfig.read(folder).describe_kv
    assert describe(16) == describe(32) != describe(33) == describe(512)


def test_the_text_model_of_a_gemma_that_also_sees_images(tmp_path):
    folder = write_family(tmp_path, "gemma3")
    expected, text = scores(folder), json.loads((folder / "config.json").read_text())
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    vision = {"vision_tower.vision_model.post_layernorm.weight": torch.ones(4)}
    rewrite_weights(folder, lambda weights: vision | {f"language_model.{name}": one for name, one in weights.items()})
    assert scores(folder) == expected


def test_a_bare_decoder_with_a_tied_head(tmp_path):
    folder = write_family(tmp_path, "qwen2")
    expected = scores(folder)
    load_transformers(folder).model.save_pretrained(folder)
    assert "norm.weight" in load_file(folder / "model.safetensors")
    assert scores(folder) == expected


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def real_folder(request):
    return find_folder(request.param)


def test_real_weights(real_folder):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(real_folder).encode("The tide came in at four, and the ferry left at")
    (output,) = run_together(real_folder, [prompt], CPU, prompt_logprobs=0, max_tokens=24)
    error = mean_error(load_transformers(real_folder), output)
    print(f"mean logprob error: {error:.5f}")
    assert error < 0.02
