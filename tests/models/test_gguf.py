"""Models from GGUF files, through the engine. tests/quantized has every family, from llama.cpp's converter."""

import logging

import gguf
import numpy as np
import pytest
import torch

from asyncllm import AsyncLLM, PoolingParams, SamplingParams, StartupError, VLLMValidationError
from asyncllm.models.stored import find_model
from asyncllm.worker.startup import choose_dtype
from tests.adapters import run_mixed, write_adapter
from tests.gguf_files import CONFIG, METADATA, Type, random_blocks, tiny_tensors, write_tiny_gguf
from tests.gguf_vocabularies import CONTROL, small_byte_level
from tests.oracle import random_prompt, run_together, scored_tokens
from tests.tiny_models import write_tiny_llama

CPU, PROMPT = {"device": "cpu"}, random_prompt(0, 40)


def scores(model, **engine_args):
    return scored_tokens(run_together(model, [PROMPT], CPU | engine_args)[0])


def refusal(model, **engine_args):
    with pytest.raises(StartupError) as raised:
        AsyncLLM(str(model), **CPU | engine_args)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("original"), dtype=torch.float32, **CONFIG)


def test_a_float_file_gives_the_bits_of_its_original_however_it_is_named(tmp_path, original):
    file, expected = write_tiny_gguf(tmp_path / "one/tiny-F32.gguf"), scores(original)
    write_tiny_gguf(tmp_path / "one/mmproj-F32.gguf", seed=1)
    write_tiny_gguf(tmp_path / "two/F32/tiny.gguf", split_max_tensors=8)
    write_tiny_gguf(tmp_path / "two/tiny-BF32.gguf", seed=1)
    (tmp_path / "sha256-0123").write_bytes(file.read_bytes())
    for name in (file, file.parent, tmp_path / "two:f32", tmp_path / "sha256-0123"):
        assert scores(name) == expected
    assert "several models: name one of 'F32/tiny-00001-of-00003.gguf', 'tiny-BF32.gguf'" in refusal(tmp_path / "two")
    assert "has no GGUF file for 'Q4_0'; it has 'tiny-F32.gguf'" in refusal(tmp_path / "one:Q4_0")
    assert "is not a GGUF file, or a folder with one" in refusal(tmp_path / "one/typo.gguf")


def test_load_format_chooses_where_a_folder_has_both(tmp_path, original):
    write_tiny_llama(tmp_path, dtype=torch.float32, **CONFIG)
    file = write_tiny_gguf(tmp_path / "other.gguf", seed=1)
    assert scores(tmp_path) == scores(original) != scores(tmp_path, load_format="gguf") == scores(file)
    assert scores(file, load_format="dummy") != scores(file)
    assert "has no safetensors" in refusal(file, load_format="safetensors")
    assert "has no GGUF file" in refusal(original, load_format="gguf")


async def test_the_tokenizer_may_come_from_elsewhere(tmp_path, original):
    file = write_tiny_gguf(tmp_path / "tiny.gguf")
    unknown = write_tiny_gguf(tmp_path / "unknown.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    assert "'novel'" in refusal(unknown)
    for model, tokenizer, eos in [(file, None, "</s>"), (unknown, original, "<|im_end|>"), (original, file, "</s>")]:
        async with AsyncLLM(str(model), tokenizer=tokenizer, **CPU) as llm:
            assert llm.get_tokenizer().eos_token == eos


@pytest.mark.parametrize(
    ("kind", "head", "on_cpu", "on_gpu"),
    [
        ("F16", "F16", torch.float16, torch.float16),
        ("BF16", "BF16", torch.bfloat16, torch.bfloat16),
        ("Q8_0", "Q8_0", torch.float16, torch.bfloat16),
        ("Q8_0", "BF16", torch.bfloat16, torch.bfloat16),
        ("F16", "BF16", torch.float32, torch.bfloat16),
    ],
)
def test_the_default_dtype_holds_the_files_floats(tmp_path, kind, head, on_cpu, on_gpu):
    file = write_tiny_gguf(tmp_path / "tiny.gguf", kind, tensors={"output.weight": tiny_tensors(head)["output.weight"]})
    config = find_model(file).read_config()
    assert [choose_dtype("auto", config, torch.device(name)) for name in ("cpu", "cuda")] == [on_cpu, on_gpu]


def test_norms_are_not_rounded_to_the_dtype(tmp_path):
    files = [
        write_tiny_gguf(tmp_path / f"{gain}.gguf", "BF16", tensors={"output_norm.weight": np.full(64, gain, "f")})
        for gain in (1, 1.001)
    ]
    assert scores(files[0]) != scores(files[1])


def test_stored_kv_serves_only_the_same_weights(tmp_path, certain_hits):
    settings = CPU | {"kv_store": (tmp_path / "kv").as_uri(), "kv_chunk_size": 32}
    cases = [
        ("Q4_0", 0),
        ("Q4_0", 1),
        ("IQ4_NL", 0),
        ("Q4_0", 0),
    ]  # the third has the same bytes, which mean other weights
    tensors = {seed: tiny_tensors("Q4_0", seed) for seed in (0, 1)}
    cached = []
    for index, (kind, seed) in enumerate(cases):
        own = {name: (data, Type[kind] if data.ndim > 1 else was) for name, (data, was) in tensors[seed].items()}
        file = write_tiny_gguf(tmp_path / f"{index}.gguf", tensors=own)
        cached.append(run_together(file, [PROMPT], settings)[0].num_cached_tokens)
    assert cached == [0, 0, 0, 32]


def test_an_adapters_copy_of_a_table_must_be_what_the_file_was_made_from(tmp_path, original):
    adapter = write_adapter(tmp_path / "adapter", original, save_embedding_layers=True)
    own, other = (write_tiny_gguf(tmp_path / f"{seed}.gguf", "Q4_0", seed=seed) for seed in (0, 1))
    adapted, plain = run_mixed(own, [PROMPT] * 2, [adapter, None], CPU)
    assert scored_tokens(adapted) != scored_tokens(plain)
    assert "differs from the model's own" in refusal(other, enable_lora=True, lora_modules=[f"a={adapter}"])


async def test_an_embedding_model_has_its_pooling_and_no_head(tmp_path):
    def write(pooling):
        metadata = {"llama.pooling_type": int(pooling)}
        return str(write_tiny_gguf(tmp_path / f"{pooling}.gguf", metadata=metadata, tensors={"output.weight": None}))

    async def embed(llm, **params):
        return [output async for output in llm.encode("a b c", PoolingParams(**params))][-1].outputs.data.tolist()

    async with AsyncLLM(write(gguf.PoolingType.MEAN), **CPU) as llm:
        assert await embed(llm) == await embed(llm, pooling_type="MEAN") != await embed(llm, pooling_type="LAST")
        with pytest.raises(VLLMValidationError, match="head"):
            await anext(llm.generate("a", SamplingParams()))
    async with AsyncLLM(write(gguf.PoolingType.CLS), **CPU) as llm:
        assert await embed(llm) == await embed(llm, pooling_type="CLS") != await embed(llm, pooling_type="MEAN")


def test_end_tokens_are_found_by_id_and_by_text(tmp_path):
    metadata = small_byte_level({"<end_of_turn>": CONTROL}, eot_token_id=7, eom_token_id=9)
    config = find_model(write_tiny_gguf(tmp_path / "tiny.gguf", metadata=metadata)).read_config()
    assert config.eos_token_ids == {1, 7, 9, len(METADATA["tokenizer.ggml.tokens"])}


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>"], ["<|user|>"]),  # Phi-3
        (["<|return|>", "<|call|>"], ["<|end|>"]),  # gpt-oss
        (["<turn|>", "<|tool_response>"], ["<tool_call|>"]),  # Gemma 4
        (["<|user|>", "<|observation|>"], ["[gMASK]"]),  # GLM
        (["</assistant>"], ["<assistant>"]),  # Laguna
    ],
)
def test_which_markers_end_an_answer_depends_on_the_model(tmp_path, ends, others):
    metadata = small_byte_level(dict.fromkeys(ends + others, CONTROL))
    config = find_model(write_tiny_gguf(tmp_path / "tiny.gguf", metadata=metadata)).read_config()
    assert {metadata["tokenizer.ggml.tokens"][token] for token in config.eos_token_ids} == {"</s>", *ends}


@pytest.mark.parametrize("name", ["m" * 300, "m" * 300 + ".gguf", "m" * 300 + ":Q4_0"])
@pytest.mark.parametrize("setting", ["model", "tokenizer"])
def test_a_name_that_is_too_long_for_a_path_is_refused(original, name, setting):
    assert "File name too long" in refusal(**{"model": original, setting: name})


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"mirostat": 2}, "general.sampling.mirostat = 2"),
        ({"penalty_last_n": 64, "penalty_repeat": 1.2}, "general.sampling.penalty_last_n = 64"),
        ({"temp": "hot"}, "general.sampling.temp must be a finite number"),
        ({"top_p": 1.5}, "general.sampling: top_p"),
    ],
)
def test_a_sampler_that_we_lack_is_refused_unless_the_defaults_are_ignored(tmp_path, setting, cause):
    metadata = {f"general.sampling.{key}": value for key, value in setting.items()}
    file = write_tiny_gguf(tmp_path / "tiny.gguf", metadata=metadata)
    assert cause in refusal(file)
    assert scores(file, generation_config="vllm")


def test_a_window_that_a_llama_file_records_is_applied(tmp_path):
    file = write_tiny_gguf(tmp_path / "tiny.gguf", metadata={"llama.attention.sliding_window": 8})
    assert find_model(file).read_config().windows == (8, 8)


def test_what_cannot_change_the_answer_is_accepted(tmp_path, original):
    metadata = {"llama.expert_count": 0, "llama.attention.causal": True, "llama.rope.dimension_count": 16}
    metadata |= {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0, "general.novel": "x"}
    metadata |= {"general.sampling.penalty_last_n": 64, "general.sampling.mirostat": 0}
    assert scores(write_tiny_gguf(tmp_path / "tiny.gguf", metadata=metadata)) == scores(original)


def with_infinite_scale():
    data, kind = tiny_tensors("Q4_0")["blk.1.ffn_down.weight"]
    data[-1, -18:-16] = np.float16([np.inf]).view(np.uint8)
    return {"blk.1.ffn_down.weight": (data, kind)}


YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported; these are: llama, qwen2"),
        ({"metadata": {"general.type": "adapter"}}, "is not a model: its general.type is 'adapter'"),
        ({"metadata": {"llama.expert_shared_count": 1}}, "llama.expert_shared_count = 1 is not supported"),
        ({"metadata": {"llama.novel_scale": 2.0}}, "llama.novel_scale = 2.0 is not supported"),
        ({"metadata": {"llama.attention.causal": False}}, "llama.attention.causal = False"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count = 8"),
        ({"metadata": {"llama.rope.scaling.type": "novel"}}, "llama.rope.scaling.type must be one of"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "LongRoPE needs the tensors"),
        ({"metadata": YARN | {"llama.rope.scaling.yarn_attn_factor": 0.9}}, "yarn_attn_factor = 0.8999"),
        ({"metadata": YARN | {"llama.rope.scaling.factor": 1e9}}, "its YaRN settings claim"),
        ({"metadata": {"llama.embedding_length": None}}, "llama.embedding_length is missing"),
        ({"metadata": {"llama.block_count": 2**20}}, "llama.block_count must be an integer from 1 to 21"),
        ({"metadata": {"llama.context_length": 2**31 - 1}}, "llama.context_length must be an integer"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 1]}}, "head_count_kv = [2, 1] is not supported"),
        ({"metadata": {"llama.attention.head_count_kv": [2]}}, "head_count_kv must be an integer"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "tiny.gguf: 4 attention heads can't share 3"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": float("nan")}}, "must be a finite number"),
        ({"metadata": {"llama.feed_forward_length": 2**24}}, "ffn_gate.weight has shape [96, 64]; its metadata needs"),
        ({"metadata": {"llama.block_count": 1}}, "tensors that are not supported: 'blk.1.attn_k.weight'"),
        ({"tensors": {"output.bias": np.ones(272, "f")}}, "tensors that are not supported: 'output.bias'"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "tensor blk.1.ffn_up.weight is missing"),
        ({"tensors": {"token_embd.weight": None}}, "tensor token_embd.weight is missing"),
        ({"tensors": {"output_norm.weight": (np.zeros(68, np.uint8), Type.Q8_0)}}, "only matrices may be quantized"),
        ({"tensors": {"rope_freqs.weight": np.zeros(8, "f")}}, "rope_freqs.weight has a value that is not finite, or"),
        ({"tensors": {"rope_freqs.weight": np.ones(5, "f")}}, "RoPE settings are not valid"),
        ({"tensors": with_infinite_scale()}, "down_proj has a scale that is not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, changes, cause):
    assert cause in refusal(write_tiny_gguf(tmp_path / "tiny.gguf", **changes))


def test_widening_is_announced_once(tmp_path, caplog):
    tensors = {}
    for layer in range(2):
        tensors[f"blk.{layer}.ffn_down.weight"] = random_blocks(Type.IQ3_S, 64, 256), Type.IQ3_S
        tensors |= {f"blk.{layer}.ffn_{name}.weight": np.zeros((256, 64), "f") for name in ("gate", "up")}
    file = write_tiny_gguf(tmp_path / "tiny.gguf", metadata={"llama.feed_forward_length": 256}, tensors=tensors)
    with caplog.at_level(logging.WARNING, "asyncllm"):
        assert scores(file)
    assert caplog.text.count("No kernel reads IQ3_S, so those weights are widened without loss, from") == 1
