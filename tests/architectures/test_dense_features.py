"""The families without experts, with the engine's other features."""

import copy
import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

from asyncllm import AsyncLLM
from tests.adapters import run_mixed
from tests.architectures.harness import MAX_ERROR, engine_args, error_against_transformers
from tests.engine.test_encode import encode
from tests.models.test_against_transformers import rewrite_weights
from tests.oracle import WHOLE_ROWS, finish, max_error, mean_error, run_together, scored_tokens
from tests.worker.test_startup import edit_config

# Between them, these have every kind of tensor and every prefix.
NAMES = ["Ministral-3-3B-Instruct-2512", "granite-3.3-2b-instruct", "olmo3", "glm4", "gemma4", "gemma-4-31B-it"]


def copied(model, folder):
    shutil.copytree(model.folder, folder)
    return model._replace(folder=folder, reference=copy.deepcopy(model.reference))


@pytest.mark.parametrize("name", NAMES)
def test_int8_stays_close(written, name):
    model = written(name)
    args = engine_args(model, quantization="int8", dtype="float32")
    (output,) = run_together(model.folder, [model.prompt], args, prompt_logprobs=0)
    assert 1e-5 < mean_error(model.reference, output) < 0.1


@pytest.mark.parametrize("name", ["Ministral-3-3B-Instruct-2512", "glm4", "gemma4"])
def test_an_fp8_checkpoint_as_mistral_publishes_them(written, name, tmp_path):
    """Each projection has one scale, and one for its activations, which we don't round."""
    model = copied(written(name), tmp_path / "model")

    def quantize(weights):
        for key in [key for key in weights if key.endswith(("proj.weight", "projection.weight", "gate.weight"))]:
            original = weights[key]
            scale = original.abs().max() / 448
            weights[key] = (original / scale).to(torch.float8_e4m3fn)
            weights |= {f"{key}_scale_inv": scale, key.replace("weight", "activation_scale"): torch.tensor(0.1)}
            (parameter,) = (one for one in model.reference.parameters() if torch.equal(one, original))
            parameter.data = weights[key].float() * scale
        return weights

    rewrite_weights(model.folder, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
    edit_config(model.folder, quantization_config=settings)
    assert error_against_transformers(model) < MAX_ERROR


@pytest.mark.parametrize("name", NAMES)
async def test_dummy_weights_need_no_file_and_give_varied_logits(written, name, tmp_path):
    shutil.copytree(written(name).folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    async with AsyncLLM(str(tmp_path / "model"), **engine_args(written(name), load_format="dummy")) as llm:
        assert len(set(scored_tokens(await finish(llm, written(name).prompt)))) > 1


@pytest.mark.parametrize("name", ["ministral3", "granite", "olmo3", "smollm3", "glm4", "gemma4"])
async def test_a_decoder_that_was_saved_without_its_head_embeds(written, name, tmp_path):
    model = copied(written(name), tmp_path / "model")
    model.reference.model.save_pretrained(model.folder)
    with torch.no_grad():
        states = model.reference.model(torch.tensor([model.prompt])).last_hidden_state[0]
    async with AsyncLLM(str(model.folder), **engine_args(model)) as llm:
        for pooling, expected in [("LAST", states[-1]), ("MEAN", states.mean(0))]:
            output = await encode(llm, model.prompt, pooling_type=pooling, use_activation=False)
            torch.testing.assert_close(output.outputs.data, expected, atol=MAX_ERROR, rtol=0)


def adapt(model, folder, **options):
    """Save a seeded adapter on all linear layers, a tower's too, and return PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    base, generator = copy.deepcopy(model.reference), torch.Generator().manual_seed(0)
    targets = [name for name, one in base.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(base, LoraConfig(target_modules=targets, **options))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                parameter += torch.randn(parameter.shape, generator=generator) * 0.05
        adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_on_every_linear_layer_with_its_own_embedding_and_head(written, name, tmp_path):
    model = written(name)
    adapted = adapt(model, tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    has_tower = any("vision_tower" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert has_tower == hasattr(model.reference.config, "vision_config")
    args = engine_args(model, dtype="float32")
    outputs = run_mixed(model.folder, [model.prompt] * 2, [str(tmp_path), None], args, **WHOLE_ROWS)
    assert max_error(adapted, outputs[0]) < MAX_ERROR < max_error(model.reference, outputs[0])
    assert max_error(model.reference, outputs[1]) < MAX_ERROR


def test_olmo3_with_the_flat_rope_settings_that_some_fine_tunes_have(written, tmp_path):
    model = copied(written("Olmo-3-7B-Instruct"), tmp_path / "model")
    config = json.loads((model.folder / "config.json").read_text())
    flat = config["rope_scaling"] | {"rope_theta": config["rope_theta"]}
    edit_config(model.folder, rope_parameters=flat, rope_scaling=None, rope_theta=None)
    assert error_against_transformers(model) < MAX_ERROR
