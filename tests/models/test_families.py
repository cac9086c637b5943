import json

import pytest
import torch
from safetensors.torch import load_file

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.config import ModelConfig
from tests.families import CONFIGS, write_family
from tests.models.test_against_transformers import rewrite_weights
from tests.oracle import (
    WHOLE_ROWS,
    load_transformers,
    max_error,
    mean_error,
    random_prompt,
    run_together,
    scored_tokens,
)

CPU = {"device": "cpu"}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([300, 40, 77])]


def scores(folder, prompts=PROMPTS, **engine_args):
    return [scored_tokens(output) for output in run_together(folder, prompts, CPU | engine_args)]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("backend", "respelt"), [("auto", False), ("auto", True), ("reference", False)])
def test_logprobs_agree_with_transformers(tmp_path, name, backend, respelt):
    folder = write_family(tmp_path, name, respelt=respelt)
    (output,) = run_together(folder, PROMPTS[:1], CPU | {"backend": backend}, **WHOLE_ROWS)
    assert max_error(load_transformers(folder), output) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_bits_alone_chunked_preempted_and_from_a_store(tmp_path, name, certain_hits):
    folder = write_family(tmp_path, name, torch.bfloat16)
    expected, store = scores(folder, max_num_seqs=1), {"kv_store": (tmp_path / "kv").as_uri(), "kv_chunk_size": 32}
    assert scores(folder, max_num_batched_tokens=23, num_gpu_blocks_override=22, **store) == expected
    (warm,) = run_together(folder, PROMPTS[:1], CPU | store)
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (288, expected[0])


@pytest.mark.parametrize(("engine_args", "length"), [({}, 20), ({"max_model_len": 2048}, 520)], ids=["short", "long"])
def test_longrope_takes_its_long_factors_only_when_asked_for_a_long_context(tmp_path, engine_args, length):
    folder = write_family(tmp_path, "phi4 mini")
    (output,) = run_together(folder, [random_prompt(0, length)], CPU | engine_args, **WHOLE_ROWS)
    assert max_error(load_transformers(folder), output) < 1e-4


def test_longrope_defaults_to_its_trained_length_and_keys_the_kv_by_its_factors(tmp_path):
    config = ModelConfig.read(write_family(tmp_path, "phi4 mini"))
    assert (config.default_context, config.max_positions) == (512, 2048)
    assert config.describe_kv(16) == config.describe_kv(512) != config.describe_kv(513) == config.describe_kv(2048)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_gemma_is_kept_from_float16_on_a_gpu(tmp_path, monkeypatch, name):
    class ChosenError(Exception):
        pass

    def select_ops(backend, device, dtype, **_):
        raise ChosenError(str(dtype))

    monkeypatch.setattr("asyncllm.engine.build_ranks.select_device", torch.device)
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", select_ops)
    gemma, llama = (str(write_family(tmp_path / one, one, torch.float16)) for one in (name, "llama"))
    with pytest.raises(StartupError, match="overflow in float16 on a GPU: pass --dtype bfloat16"):
        AsyncLLM(gemma, device="cuda", dtype="half")
    for model, dtype in [(gemma, "bfloat16"), (llama, "float16")]:
        with pytest.raises(ChosenError, match=f"torch.{dtype}"):
            AsyncLLM(model, device="cuda")


def test_on_the_cpu_a_residual_past_float16s_range_is_right(tmp_path):
    folder = write_family(tmp_path, "gemma3", torch.float16)
    large = {"model.layers.0.post_feedforward_layernorm.weight": torch.full((128,), 60000, dtype=torch.float16)}
    rewrite_weights(folder, lambda weights: weights | large)
    reference = load_transformers(folder)
    assert reference(torch.tensor(PROMPTS[1:2]), output_hidden_states=True).hidden_states[1].abs().max() > 2 * 65504
    (output,) = run_together(folder, PROMPTS[1:2], CPU, **WHOLE_ROWS)
    assert max_error(reference, output) < 0.005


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
    (output,) = run_together(real_folder, [prompt], CPU, max_tokens=24, **WHOLE_ROWS)
    reference = load_transformers(real_folder)
    assert (
        max_error(reference, output)
        < {"float32": 0.003, "bfloat16": 0.35}[ModelConfig.read(real_folder).dtype or "float32"]
    )
    assert mean_error(reference, output) < 0.02
