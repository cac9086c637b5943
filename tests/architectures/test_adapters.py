"""Adapters on the newer families, against `peft`."""

import re
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, LoRARequest, StartupError, VLLMValidationError
from asyncllm.lora import peft
from asyncllm.ops.cpu.backend import CpuOps
from asyncllm.ops.host import Memory
from asyncllm.ops.profile import GPU_PROFILE
from tests.adapters import run_mixed
from tests.architectures.adapters import (
    ROUTERS,
    STACKED,
    WEIGHTS,
    Trained,
    assert_agrees_with_peft,
    edit_adapter,
    load_peft,
    write_adapter,
    write_by_expert,
)
from tests.architectures.harness import engine_args
from tests.oracle import random_prompt, run_together, scored_tokens
from tests.worker.test_startup import edit_config

EXPERTS = "base_model.model.model.layers.1.mlp.experts"
DENSE = ["granite", "mistral3-respelt"]  # test_dense_features.py has the others
WITH_EXPERTS = ["qwen3_moe", "Mixtral-8x7B-Instruct-v0.1", "glm4_moe", "gpt_oss", "laguna", "gemma-4-26B-A4B-it"]
HYBRID = ["lfm2", "lfm2_moe", "Qwen3.5-0.8B", "qwen3_5_moe", "qwen3_next"]


@pytest.mark.parametrize("name", [*DENSE, *WITH_EXPERTS, "deepseek_v3", "glm4_moe_lite", *HYBRID])
def test_every_module_of_each_family(written, tmp_path, name):
    assert_agrees_with_peft(written(name), [write_adapter(tmp_path, written(name))])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_one_part_at_a_time_through_two_slots(written, tmp_path, backend):
    """So a slot must keep nothing of the adapter before. A lone stacked tensor has the same keys whichever it is."""
    patterns = {"rank_pattern": {"gate_up_proj": 20, "gate.weight": 3, "gate": 1}, "alpha_pattern": {"down_proj": 30}}
    options = [
        patterns | {"target_modules": ["q_b_proj"], "use_rslora": True},
        {"target_modules": [], "target_parameters": STACKED[:1]},
        {"target_modules": ["kv_b_proj"], "target_parameters": [], "r": 17},
        {"target_modules": [], "target_parameters": STACKED[1:], "r": 1},
        {"target_modules": [], "target_parameters": [ROUTERS[0], "o_proj.weight"]},
        # PEFT turns these older names into parameters, and doubles the rank of the fused one.
        {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"], "target_parameters": None},
    ]
    model = written("deepseek_v3")
    adapters = [write_adapter(tmp_path / str(seed), model, seed, **one) for seed, one in enumerate(options)]
    assert_agrees_with_peft(model, adapters, backend=backend, max_loras=2, max_lora_rank=20)


def modules_of(model, pattern):
    names = load_file(model.folder / "model.safetensors")
    return [name.removesuffix(".weight") for name in names if re.search(rf"({pattern})\.weight", name)]


@pytest.mark.parametrize("name", ["deepseek_v3", "Mixtral-8x7B-Instruct-v0.1"])
def test_a_pair_for_each_expert(written, tmp_path, name):
    modules = modules_of(written(name), r"\.(gate|gate_proj|up_proj|down_proj|o_proj|w[123])")
    assert any(".experts.7." in module for module in modules)
    folder = write_by_expert(tmp_path, written(name), dict.fromkeys(modules, 4), r=4, lora_alpha=6)
    assert_agrees_with_peft(written(name), [load_peft(written(name), folder)])


@pytest.mark.parametrize("name", ["deepseek_v3", "Laguna-XS.2"])
def test_pairs_for_some_experts_with_ranks_of_their_own(written, tmp_path, name):
    """PEFT can't stack these, so the reference has them merged into its checkpoint."""
    model = written(name)
    modules = modules_of(model, r"experts\.\d*[1256]\.(up|down)_proj|shared_experts?\.up_proj")
    ranks = {module: 9 if "2.up_proj" in module else 4 for module in modules}
    folder = write_by_expert(tmp_path / "adapter", model, ranks, r=4, lora_alpha=6, rank_pattern={r"\d*2\.up_proj": 9})
    tensors, pairs = load_file(model.folder / "model.safetensors"), load_file(f"{folder}/{WEIGHTS}")
    for module, rank in ranks.items():
        a, b = (pairs[f"base_model.model.{module}.lora_{half}.weight"] for half in "AB")
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + 6 / rank * b @ a
    save_file(tensors, shutil.copytree(model.folder, tmp_path / "merged") / "model.safetensors")
    merged = type(model.reference).from_pretrained(tmp_path / "merged", dtype=torch.float32)
    assert_agrees_with_peft(model, [Trained(folder, merged)])


def test_pairs_for_the_keys_of_a_layer_that_shares_anothers_are_ignored(written, tmp_path):
    def with_copies(tensors):
        keys = [key for key in tensors if re.search(r"layers\.2\.self_attn\.[kv]_proj", key)]
        assert len(keys) == 4
        return tensors | {key.replace("layers.2", "layers.4"): tensors[key] for key in keys}

    adapter = write_adapter(tmp_path, written("gemma4"))
    edit_adapter(adapter.folder, with_copies)
    assert_agrees_with_peft(written("gemma4"), [adapter])


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_the_same_bits_alone_mixed_chunked_and_preempted(written, tmp_path, name):
    model = written(name)
    folders = [*(write_adapter(tmp_path / str(rank), model, rank, r=rank).folder for rank in (4, 20, 16)), None]
    prompts, args = [random_prompt(seed, 30 + seed) for seed in range(4)], engine_args(model, dtype="bfloat16")

    def scores(**others):
        outputs = run_mixed(model.folder, prompts, folders, args | {"max_lora_rank": 20} | others, max_tokens=40)
        return [*map(scored_tokens, outputs)]

    alone = scores(max_num_seqs=1, max_loras=1)
    assert scores() == alone
    assert scores(max_num_batched_tokens=7, num_gpu_blocks_override=9, max_loras=2) == alone
    assert scored_tokens(run_together(model.folder, prompts[-1:], args, max_tokens=40)[0]) == alone[-1]


@pytest.fixture(scope="module")
def stacked(written, tmp_path_factory):
    """Only on the experts of `deepseek_v3`. Don't change its files."""
    folder = tmp_path_factory.mktemp("stacked")
    return write_adapter(folder, written("deepseek_v3"), target_modules=[], target_parameters=STACKED).folder


def engine(model, **others):
    return AsyncLLM(str(model.folder), **engine_args(model, enable_lora=True, **others))


def pair_for(module, inputs, outputs, rank=8):
    return {f"{module}.lora_A.weight": torch.ones(rank, inputs), f"{module}.lora_B.weight": torch.ones(outputs, rank)}


async def test_what_cannot_be_applied_is_named(written, stacked, tmp_path):
    cases = [
        ("match nothing.*experts.8.up_proj", lambda all: pair_for(f"{EXPERTS}.8.up_proj", 64, 48), {}),
        ("match nothing.*experts.0.fc1", lambda all: pair_for(f"{EXPERTS}.0.fc1", 64, 48), {}),
        ("match nothing.*layers.0.mlp.experts", lambda all: pair_for(EXPERTS.replace("1", "0"), 48, 64, 64), {}),
        ("lack a half.*experts.lora_A", lambda all: {key: all[key] for key in all if "s.lora_B" not in key}, {}),
        ("two pairs for one projection", lambda all: all | pair_for(f"{EXPERTS}.0.up_proj", 64, 48), {}),
        ("two pairs for one projection", lambda all: all | pair_for(f"{EXPERTS}.base_layer", 48, 64, 64), {}),
        (
            "0.w3 has a second pair",
            lambda all: pair_for(f"{EXPERTS}.0.up_proj", 64, 48) | pair_for(f"{EXPERTS}.0.w3", 64, 48),
            {},
        ),
        ("neither gate_up_proj nor down_proj.*biases", lambda all: pair_for(EXPERTS, 96, 8), {}),
        ("swapped.*before 0.19", lambda all: pair_for(EXPERTS, 64, 48, 64), {}),
        (r"\[56, 48\].*\[64, 48\]", lambda all: pair_for(EXPERTS, 48, 64, 7 * 8), {}),
        ("gate_up_proj has rank 32.*--max-lora-rank", lambda all: all, {"rank_pattern": {"gate_up_proj": 32}}),
        ("not finite", lambda all: {key: all[key] / 0 for key in all}, {}),
        ("target_parameters must be a list", lambda all: all, {"target_parameters": "down_proj"}),
    ]
    async with engine(written("deepseek_v3")) as llm:
        for index, (message, change, options) in enumerate(cases):
            folder = edit_adapter(shutil.copytree(stacked, tmp_path / str(index)), change, **options)
            with pytest.raises(VLLMValidationError, match=message):
                await llm.add_lora(LoRARequest("bad", 1, str(folder)))


async def test_an_old_layout_is_refused_where_the_shape_cannot_show_it(written, stacked, tmp_path):
    """Its experts are half as wide as the model, so gate_up_proj is square."""
    folder = edit_config(shutil.copytree(written("deepseek_v3").folder, tmp_path / "model"), moe_intermediate_size=32)
    adapter = edit_adapter(shutil.copytree(stacked, tmp_path / "adapter"), lambda all: pair_for(EXPERTS, 64, 64, 64))
    async with engine(written("deepseek_v3")._replace(folder=folder), load_format="dummy") as llm:
        assert await llm.add_lora(LoRARequest("new", 1, str(adapter)))
        with pytest.raises(VLLMValidationError, match="swapped"):
            await llm.add_lora(LoRARequest("old", 2, str(edit_adapter(adapter, peft_version="0.18.1"))))


async def test_the_key_covers_each_experts_pair(written, stacked, tmp_path):
    def change_the_last_expert(tensors):
        tensors[f"{EXPERTS}.lora_B.weight"][-1, -1] += 1
        return tensors

    other = edit_adapter(shutil.copytree(stacked, tmp_path / "other"), change_the_last_expert)
    async with engine(written("deepseek_v3")) as llm:
        for index, folder in enumerate((stacked, other, stacked), 1):
            await llm.add_lora(LoRARequest(f"adapter{index}", index, str(folder)))
        first, second, third = (adapter.digest for adapter in llm.loras.values())
    assert first == third != second


async def test_pairs_that_do_not_fit_in_host_memory_are_refused(written, stacked, tmp_path, monkeypatch):
    """There is room for the one expert's pair, but not for the zeros that the other seven get."""
    one = edit_adapter(shutil.copytree(stacked, tmp_path / "one"), lambda all: pair_for(f"{EXPERTS}.0.up_proj", 64, 48))
    async with engine(written("deepseek_v3")) as llm:
        monkeypatch.setattr(peft, "host_memory", lambda: Memory(2**30, 10000))
        for folder in (stacked, str(one)):
            with pytest.raises(VLLMValidationError, match="too little memory: its pairs for the experts"):
                await llm.add_lora(LoRARequest("large", 1, folder))


async def test_empty_slots_take_no_host_memory(written):
    model, process = written("deepseek_v3"), psutil.Process()
    before = process.memory_info()
    async with engine(model, max_loras=512, max_lora_rank=256, dtype="float32"):
        now = process.memory_info()
    slots = 512 * 256 * 8 * 3 * (64 + 48) * 4
    assert now.vms - before.vms > slots > 8 * (now.rss - before.rss)


def test_target_modules_leave_the_others_without_slots(written, stacked, tmp_path):
    model, only = written("deepseek_v3"), ["fused_qkv_a_proj", "kv_b_proj", "down_proj"]
    modules = ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "shared_experts.down_proj"]
    adapter = write_adapter(tmp_path, model, target_modules=modules, target_parameters=[])
    assert_agrees_with_peft(model, [adapter], lora_target_modules=only)
    with pytest.raises(StartupError, match=r"layers.1.mlp.experts, which has no slot: add experts to --lora-target"):
        engine(model, lora_target_modules=only, lora_modules=[f"experts={stacked}"])
    with pytest.raises(StartupError, match="has 'q_proj', but the model has only down_proj, embed_tokens, experts, "):
        engine(model, lora_target_modules="q_proj")


@pytest.mark.parametrize(
    ("name", "only", "modules"),
    [
        ("lfm2-biased", ["w1", "in_proj"], ["w1", "in_proj"]),
        ("qwen3_5", ["in_proj_ba"], ["in_proj_b", "in_proj_a"]),
    ],
)
def test_target_modules_go_by_the_checkpoints_names_and_by_vllms(written, tmp_path, name, only, modules):
    adapter = write_adapter(tmp_path, written(name), target_modules=modules)
    assert_agrees_with_peft(written(name), [adapter], lora_target_modules=only)


@pytest.mark.parametrize(("name", "module"), [("lfm2", "conv.conv"), ("qwen3_5", "linear_attn.conv1d")])
async def test_a_pair_for_a_convolution_is_refused(written, tmp_path, name, module):
    folder = write_adapter(tmp_path, written(name)).folder
    edit_adapter(folder, lambda all: all | pair_for(f"base_model.model.model.layers.0.{module}", 64, 64))
    async with engine(written(name)) as llm:
        with pytest.raises(VLLMValidationError, match=f"match nothing.*{module}.lora_A"):
            await llm.add_lora(LoRARequest("bad", 1, folder))


@pytest.mark.parametrize(
    ("free", "message"),
    [
        (2**30, r"512 adapter slots of rank 256 need 2.\d GiB.*the experts, which take 1.3, with --lora-target-mod"),
        (3 * 2**30, r"for a KV pool.*slots take 2.\d GiB of that: lower --max-loras"),
    ],
)
def test_slots_that_do_not_fit_on_a_device_are_explained(written, monkeypatch, free, message):
    """The CPU back end stands in for a device whose memory is not the host's."""
    monkeypatch.setattr(CpuOps, "profile", lambda self, weights=None: GPU_PROFILE._replace(step_rows=64))
    monkeypatch.setattr(CpuOps, "memory", lambda self, release_cached=True: Memory(2**32, free * release_cached))
    with pytest.raises(StartupError, match=message):
        engine(written("deepseek_v3"), max_loras=512, max_lora_rank=256, dtype="float32")
