"""Files with the keys and tensors of much-used published ones, where those differ from what llama.cpp writes today."""

import logging

import numpy as np
import pytest

from asyncllm.checkpoints.gguf.corrections import corrected
from asyncllm.checkpoints.gguf.file import open_gguf
from asyncllm.checkpoints.gguf.names import models_among
from asyncllm.checkpoints.gguf.settings import read_settings
from asyncllm.checkpoints.gguf.vocabulary import build_tokenizer
from asyncllm.models.gguf import read_config
from asyncllm.models.stored import find_model
from asyncllm.types.errors import StartupError
from tests.gguf_files import METADATA, write_gguf, write_tiny_gguf
from tests.gguf_vocabularies import NORMAL, small_byte_level, small_sentencepiece

MISTRAL = {"block_count": 32, "context_length": 32768, "embedding_length": 4096, "feed_forward_length": 14336}
MISTRAL |= {"attention.head_count": 32, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5}
MISTRAL |= {"rope.freq_base": 1e4}
PHI3 = MISTRAL | {"context_length": 4096, "embedding_length": 3072, "feed_forward_length": 8192}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 2048}
DEEPSEEK_V3 = MISTRAL | {"block_count": 61, "embedding_length": 7168, "expert_count": 256, "expert_used_count": 8}
DEEPSEEK_V3 |= {"expert_feed_forward_length": 2048, "expert_gating_func": 2, "attention.kv_lora_rank": 512}
DEEPSEEK_V3 |= {"attention.key_length": 192, "attention.value_length": 128, "rope.dimension_count": 64}

GEMMA = {"context_length": 256, "embedding_length": 8, "feed_forward_length": 8, "attention.head_count": 2}
GEMMA |= {"attention.sliding_window": 16}
LLAMA_CPP = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
OLLAMA_1B = {"attention.layer_norm_rms_epsilon": 1e-6, "final_logit_softcapping": 30.0}
OLLAMA_1B |= {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
OLLAMA_4B = {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.head_count": 16}
VISION = {"v.patch_embedding.weight": np.ones((8, 3, 2, 2), "f"), "mm.mm_soft_emb_norm.weight": np.ones(8, "f")}


def prefixed(architecture, keys):
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def gemma3(path, layers, keys, more_tensors=()):
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], (8, 8))
    block |= dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], 8)
    block |= {"attn_q_norm": 4, "attn_k_norm": 4}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (272, 8), "output_norm": 8}
    tensors = {f"{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()} | dict(more_tensors)
    metadata = prefixed("gemma3", GEMMA | {"block_count": layers} | keys)
    metadata |= small_sentencepiece({"<start_of_turn>": NORMAL})
    return find_model(write_gguf(path, metadata, tensors, "gemma3"))


@pytest.mark.parametrize(
    ("architecture", "keys", "window"),
    [
        ("llama", MISTRAL, 4096),
        ("llama", MISTRAL | {"rope.freq_base": 1e6}, None),  # v0.2 and v0.3
        ("llama", MISTRAL | {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}, None),  # Yarn-Mistral
        ("llama", MISTRAL | {"feed_forward_length": 11008}, None),
        ("llama", MISTRAL | {"attention.sliding_window": 0}, None),
        ("llama", MISTRAL | {"expert_count": 4, "expert_used_count": 2}, None),
        ("phi3", PHI3, 2047),
        ("phi3", PHI3 | {"attention.sliding_window": 0}, None),
        ("phi3", PHI3 | {"context_length": 131072}, None),
    ],
)
def test_a_window_that_the_converter_dropped_is_restored(tmp_path, caplog, architecture, keys, window):
    tensors = {name: np.ones(1, "f") for name in ["token_embd.weight", *map(str, range(32))]}
    file = open_gguf(write_gguf(tmp_path / "model.gguf", prefixed(architecture, keys), tensors, architecture))
    with caplog.at_level(logging.INFO, "asyncllm"):
        assert read_settings(corrected(file)).config["sliding_window"] == window
    assert (f"sliding_window = {window}" in caplog.text) == bool(window)


@pytest.mark.parametrize(
    ("layers", "keys", "tensors", "scaling"),
    [(26, OLLAMA_1B, {}, {}), (34, OLLAMA_4B, VISION, {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})],
)
def test_ollamas_gemma3_is_the_model_that_llama_cpp_converts(tmp_path, layers, keys, tensors, scaling):
    ollamas = gemma3(tmp_path / "sha256-0123", layers, keys, tensors)
    assert ollamas.read_config() == gemma3(tmp_path / "model.gguf", layers, LLAMA_CPP | scaling).read_config()
    assert ollamas.load_tokenizer().tokenize("a<start_of_turn>b") == ["a", "<start_of_turn>", "b"]


def test_llama_cpps_gemma3_is_taken_at_its_word(tmp_path):
    assert gemma3(tmp_path / "unscaled.gguf", 34, LLAMA_CPP).read_config().rope["rope_type"] == "default"


def test_keys_of_other_converters_that_change_nothing_are_accepted(tmp_path):
    """Qwen1.5's files have the first, and Ollama writes the second."""
    metadata = {"llama.use_parallel_residual": True, "llama.attention.head_dim": 16}
    plain, other = write_tiny_gguf(tmp_path / "a.gguf"), write_tiny_gguf(tmp_path / "b.gguf", metadata=metadata)
    assert find_model(other).read_config() == find_model(plain).read_config()


def test_ollamas_list_of_end_tokens_counts(tmp_path):
    file = write_tiny_gguf(tmp_path / "tiny.gguf", metadata=small_byte_level(eos_token_ids=[1, 7]))
    assert find_model(file).read_config().eos_token_ids == {1, 7}


def test_text_that_is_not_utf8_matters_only_where_it_is_used(tmp_path):
    file = write_tiny_gguf(tmp_path / "tiny.gguf", metadata={"general.author": "Ren?e"})
    file.write_bytes(file.read_bytes().replace(b"Ren?e", "Renée".encode("latin-1")))
    assert len(find_model(file).load_tokenizer()) == len(METADATA["tokenizer.ggml.tokens"])
    file.write_bytes(file.read_bytes().replace(b"<think>", b"<th\xffnk>"))
    assert find_model(file).read_config().layers == 2
    with pytest.raises(StartupError, match=r"tokens is not valid UTF-8: .* --tokenizer"):
        find_model(file).load_tokenizer()


def test_a_model_may_be_named_after_its_importance_matrix():
    models = ["m-IQ3_M-imatrix.gguf", "m.q4_k_m.imatrix.gguf"]
    assert models_among([*models, "m-imatrix.gguf", "m.imatrix.gguf", "imatrix_unsloth.gguf"]) == models


def config_of(tmp_path, architecture, keys, tensors=()):
    """The config alone, which needs none of the layers' tensors."""
    stand_ins = {name: np.ones(1, "f") for name in ["token_embd.weight", *map(str, range(64))]}
    path = write_gguf(tmp_path / "model.gguf", prefixed(architecture, keys), stand_ins | dict(tensors), architecture)
    file = corrected(open_gguf(path))
    return read_config(file, read_settings(file), None)


@pytest.mark.parametrize(
    ("keys", "groups"),
    [({}, (8, 4)), ({"expert_count": 384}, (1, 1)), ({"expert_group_count": 4, "expert_group_used_count": 2}, (4, 2))],
)
def test_deepseek_v3_gets_its_groups_of_experts_back(tmp_path, keys, groups):
    experts = config_of(tmp_path, "deepseek2", DEEPSEEK_V3 | keys).experts
    assert (experts.groups, experts.top_groups) == groups


def test_ollamas_mistral3_is_the_model_that_llama_cpp_converts(tmp_path):
    towers = {"vision.block_count": 24, "image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False}
    ollamas = {"rope.scaling.beta_fast": 16.0, "rope.scaling.beta_slow": 2.0, "rope.scaling_beta": 0.1}
    ollamas |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    usual = {"rope.scaling.yarn_beta_fast": 16.0, "rope.scaling.yarn_beta_slow": 2.0}
    usual |= {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0}
    unscaled = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
    for theirs, ours in [(YARN | ollamas, YARN | usual), (unscaled, {})]:
        expected = config_of(tmp_path, "mistral3", MISTRAL | ours)
        assert config_of(tmp_path, "mistral3", MISTRAL | towers | theirs) == expected


@pytest.mark.parametrize(
    ("architecture", "metadata", "text", "tokens"),
    [
        ("mistral3", small_byte_level(pre="default"), "12", ["1", "2"]),
        ("gemma4", small_sentencepiece(pre="gemma4", merges=["a b"]), "abc", ["ab", "c"]),
    ],
)
def test_ollama_names_some_vocabularies_in_its_own_way(architecture, metadata, text, tokens):
    assert build_tokenizer(metadata | {"general.architecture": architecture}, None).tokenize(text) == tokens


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [("laguna", "a;\r\n \r\nb", ["a", ";", "\r\n", " ", "\r\n", "b"]), ("kimi-k2", "aB's一b", ["a", "B's", "一", "b"])],
)
def test_words_are_split_as_in_training_where_llama_cpp_departs(pre, text, words):
    splitter = build_tokenizer(small_byte_level(pre=pre), None)._backend.pre_tokenizer
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


def test_gpt_oss_gets_the_yarn_that_it_was_trained_with(tmp_path):
    keys = {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    config = config_of(tmp_path, "gpt-oss", MISTRAL | YARN | keys | {"attention.sliding_window": 128})
    assert config.rope["truncate"] is config.window_rope["truncate"] is False


def test_granite_4_without_mamba_layers_is_granite(tmp_path):
    hybrid = {"attention.head_count_kv": [8] * 32, "expert_count": 0, "expert_used_count": 0, "ssm.conv_kernel": 4}
    hybrid |= {"expert_shared_feed_forward_length": 14336, "rope.scaling.finetuned": True}
    assert config_of(tmp_path, "granite", MISTRAL | hybrid) == config_of(tmp_path, "granite", MISTRAL)
    with pytest.raises(StartupError, match=r"granite\.rope\.scaling\.finetuned = False is not supported"):
        config_of(tmp_path, "granite", MISTRAL | {"rope.scaling.finetuned": False})


@pytest.mark.parametrize(("stored", "gain"), [(1.0, None), (1.25, 1.25)])
def test_a_yarn_gain_of_one_means_the_usual_gain(tmp_path, stored, gain):
    keys = MISTRAL | YARN | {"attention.sliding_window": 512, "rope.scaling.yarn_attn_factor": stored}
    assert config_of(tmp_path, "olmo2", keys).rope.get("attention_factor") == gain


def test_olmo3_gets_its_yarn_gain_once_under_either_name(tmp_path):
    keys = MISTRAL | {"attention.sliding_window": 512, "rope.scaling.attn_factor": 1.25}
    config = config_of(tmp_path, "olmo2", keys | YARN)
    assert (config.rope["attention_factor"], config.window_rope["rope_type"]) == (1.25, "default")
    with pytest.raises(StartupError, match=r"olmo2\.rope\.scaling\.attn_factor = 1\.25 is not supported"):
        config_of(tmp_path, "olmo2", keys)


@pytest.mark.parametrize(("stored", "width"), [(None, 64), (128, 128)])
def test_glm4_turns_half_of_a_head_unless_its_file_says_otherwise(tmp_path, stored, width):
    assert config_of(tmp_path, "glm4", MISTRAL | {"rope.dimension_count": stored}).rope["width"] == width


@pytest.mark.parametrize(("model", "start"), [("gemma4", [1]), ("llama", [])])
def test_gemma4_gets_bos_whatever_its_file_says(model, start):
    metadata = small_sentencepiece(model=model, merges=["a b"], bos_token_id=1, add_bos_token=False)
    assert build_tokenizer(metadata, None)._backend.encode("").ids == start


def test_gemma4s_small_matrices_in_float32_do_not_decide_the_dtype(tmp_path):
    """Unsloth's files of E2B have them so. The KV would take twice the memory."""
    keys = MISTRAL | {"attention.sliding_window": 512, "attention.key_length_swa": 64}
    tensors = {f"blk.0.{name}.weight": np.ones((2, 2), "f") for name in ("inp_gate", "proj")}
    tensors["per_layer_model_proj.weight"] = np.ones((2, 2), np.float16)
    tensors["rope_freqs.weight"] = np.float32([1] * 16 + [1e30] * 48)
    assert config_of(tmp_path, "gemma4", keys, tensors).dtype == "float16"


@pytest.mark.parametrize("factors", [None, [1, 1] + [8] * 62, [1e30] + [1] * 63, [1, 1e30]])
def test_gemma4_needs_its_own_rope_factors(tmp_path, factors):
    keys = MISTRAL | {"attention.sliding_window": 512, "attention.key_length_swa": 64}
    with pytest.raises(StartupError, match=r"tensor rope_freqs\.weight is missing, or is not Gemma 4's"):
        config_of(tmp_path, "gemma4", keys, {"rope_freqs.weight": factors and np.float32(factors)})
