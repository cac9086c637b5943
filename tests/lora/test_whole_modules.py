"""Adapters that hold more than LoRA tensors for the text model, as real trainers save them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, LoRARequest
from asyncllm.ops.host import Memory
from tests.adapters import load_peft, run_mixed, write_adapter
from tests.families import CONFIGS, randomize, write_family
from tests.lora.test_against_peft import CPU, PROMPT, check_mixed
from tests.lora.test_refusals import check_refused
from tests.oracle import WHOLE_ROWS, max_error, random_prompt, run_together, scored_tokens
from tests.tiny_models import write_tiny_llama

BOTH = ["embed_tokens", "lm_head"]


def write_all(folder, model, *options):
    return [
        write_adapter(folder / str(seed), model, seed, **{"targets": ["q_proj"]} | one)
        for seed, one in enumerate(options)
    ]


def change_tensors(folder, change):
    file = Path(folder) / "adapter_model.safetensors"
    save_file({key: one.clone() for key, one in change(load_file(file)).items()}, file)


def change_options(folder, **options):
    file = Path(folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


# Gemma's embedding is tied and scaled, and its logits are capped. With one slot, each adapter follows another.
@pytest.mark.parametrize(("name", "settings"), [("llama", {"max_loras": 1}), ("gemma2", {"max_loras": 8})])
def test_an_embedding_and_a_head_that_were_trained_whole(tmp_path, name, settings):
    model = write_family(tmp_path / "model", name)
    folders = write_all(
        tmp_path,
        model,
        {"modules_to_save": BOTH, "save_embedding_layers": True},
        {"modules_to_save": ["lm_head"], "targets": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "targets": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"targets": ["embed_tokens"], "ensure_weight_tying": True},
    )
    check_mixed(model, [*folders, None], **settings)


def test_whole_tables_with_learned_positions_on_the_reference_back_end(tmp_path):
    model = write_family(tmp_path / "model", "gpt2")
    folders = write_all(tmp_path, model, {"modules_to_save": ["wte", "lm_head"], "targets": ["c_attn"]})
    check_mixed(model, [None, *folders], backend="reference")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_same_bits_alone_mixed_chunked_and_preempted(tmp_path, quantization):
    model = write_family(tmp_path / "model", "qwen2", torch.bfloat16)
    folders = [None, *write_all(tmp_path, model, {"modules_to_save": BOTH}, {}, {"modules_to_save": BOTH})]
    prompts, settings = [random_prompt(seed, 30 + seed) for seed in range(4)], CPU | {"quantization": quantization}

    def scores(**engine_args):
        return [*map(scored_tokens, run_mixed(model, prompts, folders, settings | engine_args, max_tokens=30))]

    alone = scores(max_num_seqs=1, max_loras=1)
    assert scores() == alone
    assert scores(max_num_batched_tokens=7, num_gpu_blocks_override=9, max_loras=2) == alone
    assert scored_tokens(run_together(model, prompts[:1], settings, max_tokens=30)[0]) == alone[0]


@pytest.fixture
def whole(tiny_model, tmp_path):
    return write_all(tmp_path, tiny_model, {"modules_to_save": BOTH})[0]


async def digest(llm, folder):
    await llm.add_lora(LoRARequest("a", 1, str(folder), load_inplace=True))
    return llm.loras["a"].digest


async def test_the_key_covers_each_table(engine, whole):
    async with engine() as llm:
        digests = {await digest(llm, whole)}
        for key in ("base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"):
            change_tensors(whole, lambda all, key=key: all | {key: all[key].flip(0)})
            digests.add(await digest(llm, whole))
    assert len(digests) == 3


async def test_options_of_training_change_nothing(engine, own_folder):
    async with engine() as llm:
        before = await digest(llm, own_folder)
        change_options(own_folder, unsloth_training_method="qlora", lorap_lr_ratio=16, loftq_config={"loftq_bits": 4})
        assert await digest(llm, own_folder) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: torch.cat([one, one[:2]]), r"\[261, 64\], so the vocabulary was resized"),
        (lambda one: one / 0, "lm_head.weight is not finite"),
        (None, "modules_to_save covers lm_head, but"),
    ],
)
async def test_a_bad_table_is_refused(engine, whole, change, cause):
    key = "base_model.model.lm_head.weight"
    change_tensors(whole, lambda all: all | {key: change(all[key])} if change else (all.pop(key), all)[1])
    await check_refused(engine, whole, cause)


async def test_other_whole_modules_are_refused(engine, tiny_model, tmp_path):
    (folder,) = write_all(tmp_path, tiny_model, {"modules_to_save": ["input_layernorm"]})
    await check_refused(engine, folder, "input_layernorm.*modules_to_save can hold only the embedding and the head")


async def test_tables_that_do_not_fit_are_refused(engine, whole, monkeypatch):
    monkeypatch.setattr("asyncllm.lora.peft.host_memory", lambda: Memory(2**30, 2**16))
    await check_refused(engine, whole, "too little memory")


async def test_a_tied_adapter_without_its_heads_half_is_refused(tmp_path):
    model = write_tiny_llama(tmp_path / "model", tie_word_embeddings=True)
    (folder,) = write_all(tmp_path, model, {"targets": ["embed_tokens"]})
    change_options(folder, ensure_weight_tying=True)
    await check_refused(lambda: AsyncLLM(str(model), enable_lora=True), folder, "ensure_weight_tying needs")


def test_a_gemma_adapter_that_also_covers_the_vision_tower(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=CONFIGS["gemma3"],
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = write_tiny_llama(tmp_path / "model")
    randomize(Gemma3ForConditionalGeneration(config)).save_pretrained(model)
    options = {"targets": ["q_proj", "fc1", "down_proj"], "modules_to_save": ["multi_modal_projector", *BOTH]}
    (folder,) = write_all(tmp_path, model, options)
    assert any("vision_tower" in key for key in load_file(Path(folder) / "adapter_model.safetensors"))
    adapted, base = run_mixed(model, [PROMPT] * 2, [folder, None], CPU, **WHOLE_ROWS)
    assert max_error(load_peft(model, folder), adapted) < 1e-4
    assert scored_tokens(adapted) != scored_tokens(base)
