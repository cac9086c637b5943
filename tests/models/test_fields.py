"""Each field that `transformers` reads from a checkpoint is classed, and does what its class says."""

import dataclasses
import inspect
import json
import re
import typing

import pytest
import torch
import transformers
from transformers import GenerationConfig, cache_utils, masking_utils, modeling_rope_utils, modeling_utils

from asyncllm import AsyncLLM, StartupError
from asyncllm.models.config import ModelConfig
from asyncllm.models.families import FAMILIES, MULTIMODAL
from asyncllm.models.fields import CONFIG_FIELDS, GENERATION_FIELDS, ROPE_FIELDS
from tests.families import write_family
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, random_prompt, run_together
from tests.tiny_models import write_tiny_llama
from tests.worker.test_startup import assert_refused, edit_config

# A field need not be declared: `is_causal` is only ever looked up.
LOOKED_UP = r'(?:getattr|hasattr)\(\s*(?:self\.|\w+_)?config,\s*"([a-z]\w*)"'
READ = r"\bconfig\.([a-z]\w*)\b(?!\()"
TAKEN = r'kwargs\.(?:pop|get)\(\s*"([a-z]\w*)"'


def found(pattern, *sources):
    return {name for source in sources for name in re.findall(pattern, inspect.getsource(source))}


def unclassed(names, table):
    return sorted(name for name in names if name not in table)


def declared(config):
    return {field.name for field in dataclasses.fields(config)}


def only_for_towers(module):
    """The image and sound encoders are in the text model's file, and call their own settings `config` too."""
    configs = {name: one for name, one in vars(module).items() if dataclasses.is_dataclass(one) and "Config" in name}
    towers = {name for name in configs if name.endswith(("VisionConfig", "AudioConfig"))}
    in_towers, others = (
        set().union(*(declared(configs[one]) for one in part)) for part in (towers, {*configs} - towers)
    )
    return in_towers - others


@pytest.mark.parametrize("architecture", [*FAMILIES, *MULTIMODAL])
def test_every_field_of_a_family_is_classed(architecture):
    family = FAMILIES.get(architecture) or MULTIMODAL[architecture].text_families[0]
    model = getattr(transformers, architecture)
    config, code = model.config_class, inspect.getmodule(model)
    names = declared(config) | (found(READ, code) | found(LOOKED_UP, code)) - only_for_towers(inspect.getmodule(config))
    names |= found(TAKEN, inspect.getmodule(config), transformers.PreTrainedConfig.__post_init__)
    assert {"dtype", "tie_word_embeddings"} <= names
    assert unclassed(names, CONFIG_FIELDS | family.fields) == []


def test_every_field_that_the_shared_code_looks_up_is_classed():
    names = found(LOOKED_UP, masking_utils, cache_utils, modeling_rope_utils, modeling_utils)
    assert "is_causal" in names
    assert unclassed(names, CONFIG_FIELDS) == []
    assert unclassed(typing.get_type_hints(modeling_rope_utils.RopeParameters), ROPE_FIELDS) == []


def test_every_generation_field_is_classed():
    names = found(TAKEN, GenerationConfig.__init__) | {name for name in vars(GenerationConfig()) if name[0] != "_"}
    assert "do_sample" in names
    assert unclassed(names, GENERATION_FIELDS) == []


@pytest.mark.parametrize("table", [CONFIG_FIELDS, ROPE_FIELDS, GENERATION_FIELDS])
def test_no_field_has_two_classes(table):
    names = [*table.honoured, *table.harmless, *table.refused]
    assert len(names) == len(set(names))


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path)


def test_each_refused_field_is_named_and_passes_at_its_neutral_values(folder):
    plain = (folder / "config.json").read_text()
    for name, neutral in CONFIG_FIELDS.refused.items():
        for value in (None, *neutral):
            ModelConfig.read(edit_config(folder, **{name: value}))
        with pytest.raises(StartupError, match=name.partition("_config")[0]):
            ModelConfig.read(edit_config(folder, **{name: neutral != (True,)}))
        (folder / "config.json").write_text(plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen2ForRewardModel"], "model_type": "qwen2"}, "'Qwen2ForRewardModel' is not supported"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "'LlamaBidirectionalModel' is not supported"),
        ({"model_type": "granite"}, "'granite' and architecture 'LlamaForCausalLM' disagree"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for llama"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "RoPE settings: full_attention"),
    ],
)
def test_what_would_compute_something_else_is_refused(folder, changes, message):
    assert_refused(edit_config(folder, **changes), message)


def test_an_adapter_in_the_models_folder_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "holds a LoRA adapter.*--lora-modules")


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2"])
def test_a_setting_counts_only_in_the_families_that_have_it(tmp_path, name):
    folder = write_family(tmp_path, name)
    settings = {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 1.5}
    settings |= {"qkv_bias": name != "qwen2", "rope_local_base_freq": 50.0, "sliding_window": 8}
    settings |= {"head_dim": 64} if name == "mistral" else {}  # with layer_types, `transformers` has no default
    settings |= {"mlp_bias": True} if name != "llama" else {}
    if name not in ("qwen2", "qwen3"):  # whose sliding layers need use_sliding_window
        settings["layer_types"] = ["full_attention", "sliding_attention"]
    (output,) = run_together(edit_config(folder, **settings), [random_prompt(0, 30)], {"device": "cpu"}, **WHOLE_ROWS)
    reference = load_transformers(folder)
    reference.config.use_cache = False  # its cache goes by the window even where the model has none
    assert max_error(reference, output) < 1e-4


def test_one_file_of_weights_wins_over_an_index(tmp_path):
    folder = write_tiny_llama(tmp_path, dtype=torch.float32)
    stale = write_tiny_llama(tmp_path / "stale", seed=1, dtype=torch.float32) / "model.safetensors"
    shards = dict.fromkeys(load_transformers(folder).state_dict(), stale.rename(folder / "old.safetensors").name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (output,) = run_together(folder, [[5, 6, 7]], {"device": "cpu"}, **WHOLE_ROWS)
    assert max_error(load_transformers(folder), output) < 1e-4


def test_a_text_model_adds_its_eos_ids_to_those_of_the_whole(folder):
    edit_config(folder, eos_token_id=[1, 106], text_config={"eos_token_id": 1})
    assert ModelConfig.read(folder).eos_token_ids == {1, 106}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
async def test_a_model_that_asks_for_no_sampling_is_greedy_by_default(tmp_path, file):
    folder = write_tiny_llama(tmp_path, dtype=torch.float32)
    settings = {"do_sample": False, "temperature": 1.5, "max_new_tokens": 12}
    (folder / file).write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    async with AsyncLLM(str(folder), device="cpu") as llm:
        output = [one async for one in llm.chat([{"role": "user", "content": "Hi"}])][-1]
    prompt = torch.tensor([output.prompt_token_ids])
    expected = load_transformers(folder).generate(prompt, attention_mask=torch.ones_like(prompt))
    assert [*output.prompt_token_ids, *output.outputs[0].token_ids] == expected[0].tolist()


def test_a_generation_default_that_we_lack_is_refused_unless_all_are_ignored(folder):
    (folder / "generation_config.json").write_text(json.dumps(GenerationConfig._get_default_generation_params()))
    assert ModelConfig.read(folder).generation_refusal is None
    (folder / "generation_config.json").write_text('{"begin_suppress_tokens": [7]}')
    assert_refused(folder, r"generation_config.json: begin_suppress_tokens = \[7\].*--generation-config vllm")
    AsyncLLM(str(folder), device="cpu", generation_config="vllm").shutdown()


def test_mistrals_architecture_may_have_the_type_that_transformers_gives_it_with_layer_types(tmp_path):
    settings = {"architectures": ["MistralForCausalLM"], "model_type": "ministral", "sliding_window": 24}
    write_tiny_llama(tmp_path, num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"], **settings)
    assert ModelConfig.read(tmp_path).family.model_type == "mistral"
