import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, LoRARequest, StartupError, VLLMValidationError
from tests.adapters import write_adapter
from tests.engine.helpers import PROMPT, bits, run
from tests.families import write_family

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
EMBEDDING = "base_model.model.model.embed_tokens.base_layer.weight"
HEAD = "base_model.model.lm_head.base_layer.weight"


async def check_refused(engine, folder, cause, **args):
    async with engine(**args) as llm:
        with pytest.raises(VLLMValidationError, match=f"adapter 'bad'.*{cause}"):
            await run(llm, PROMPT, lora_request=LoRARequest("bad", 1, folder))
        assert await llm.list_loras() == set()
        assert (await run(llm, PROMPT)).finished


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", "lm_head"),
        ("trainable_token_indices", [5]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2]]),
        ("not_yet_invented", 1),
        ("lora_alpha", "8"),
        ("rank_pattern", {"(": 8}),
    ],
)
async def test_options(engine, own_folder, option, value):
    file = own_folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {option: value}))
    await check_refused(engine, own_folder, option)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda all: {f"x.{key}": one for key, one in all.items()}, "match nothing.*x.base_model"),
        (lambda all: {key.replace("layers.1", "layers.2"): one for key, one in all.items()}, "layers.2"),
        (lambda all: {key: one for key, one in all.items() if key != B}, "lack a half.*q_proj.lora_A"),
        (lambda all: all | {f"{QUERY}.lora_magnitude_vector": torch.ones(256)}, "lora_magnitude_vector"),
        (lambda all: all | {f"{QUERY}.base_layer.weight": torch.ones(256, 64)}, "q_proj.base_layer"),
        (lambda all: all | {A: torch.ones(8, 65)}, r"\[8, 65\].*\[8, 64\]"),
        (lambda all: all | {A: all[A].int()}, "I32"),
        (lambda all: all | {B: all[B] / 0}, "not finite"),
        (lambda all: all | {EMBEDDING: all[EMBEDDING] + 1}, "embed_tokens.*differs"),
        (lambda all: all | {HEAD: all[HEAD].flip(0)}, "lm_head.*differs"),
        (lambda all: all | {EMBEDDING: torch.ones(260, 64)}, r"\[260, 64\].*vocabulary was resized"),
        (lambda all: all | {A.replace("layers", "vision_tower.layers"): all[A]}, "match nothing.*vision_tower"),
        (lambda all: {}, "no LoRA tensors"),
    ],
)
async def test_tensors(engine, own_folder, change, cause):
    file = own_folder / "adapter_model.safetensors"
    save_file({key: one.clone() for key, one in change(load_file(file)).items()}, file)
    await check_refused(engine, own_folder, cause)


def test_a_transposed_weight_as_a_target_parameter(tmp_path):
    """It is square, so its pair would fit."""
    model = write_family(tmp_path / "model", "gpt2")
    folder = write_adapter(tmp_path / "adapter", model, targets=["c_fc"], target_parameters=["attn.c_proj.weight"])
    with pytest.raises(StartupError, match=r"attn.c_proj.weight, which is stored transposed"):
        AsyncLLM(model, device="cpu", enable_lora=True, lora_modules=[f"bad={folder}"])


async def test_files_and_rank(engine, own_folder):
    await check_refused(engine, own_folder, "rank 8.*max_lora_rank is 4", max_lora_rank=4)
    await check_refused(engine, own_folder / "absent", "is not a folder")
    (own_folder / "adapter_model.safetensors").write_bytes(b"cut")
    await check_refused(engine, own_folder, "can't read")
    (own_folder / "adapter_model.safetensors").rename(own_folder / "adapter_model.bin")
    await check_refused(engine, own_folder, "only PEFT's safetensors")


@pytest.mark.parametrize("fields", [("", 1, "/a"), ("a\n", 1, "/a"), ("a", 0, "/a"), ("a", 1, ""), ("a", 1, "/\0")])
def test_requests(fields):
    with pytest.raises(VLLMValidationError, match="lora_"):
        LoRARequest(*fields)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"max_lora_rank": 257}, "max_lora_rank"),
        ({"max_loras": 0}, "max_loras"),
        ({"max_loras": 2, "max_cpu_loras": 1}, "max_cpu_loras"),
        ({"lora_modules": ["nameless"]}, "NAME=PATH"),
        ({"lora_modules": ["a=/x", "a=/y"]}, "different names"),
        ({"lora_modules": ["a=/absent"]}, "is not a folder"),
        ({"lora_modules": ["a=/x"], "served_model_name": "a"}, "the model's own"),
        ({"lora_modules": ["a=/x"], "enable_lora": False}, "--enable-lora"),
    ],
)
def test_settings(tiny_model, args, cause):
    with pytest.raises(StartupError, match=cause):
        AsyncLLM(tiny_model, **{"enable_lora": True} | args)


async def test_a_hub_name_is_found_in_the_cache_and_an_invalid_one_is_refused(engine, folders, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--adapter", "a" * 40
    shutil.copytree(folders[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    async with engine() as llm:
        paths = {1: "someone/adapter", 2: folders[0]}
        named, local = [bits(await run(llm, PROMPT, lora_request=LoRARequest("a", i, paths[i]))) for i in paths]
        assert named == local != bits(await run(llm, PROMPT))
    await check_refused(engine, "not/a/name", "the hub did not serve it")
