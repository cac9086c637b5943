"""The families of tests/families.py, through llama.cpp's own converter and quantizer, against `transformers`."""

import asyncio
import json
import pydoc_data.topics
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import torch

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.stored import find_model
from tests.adapters import load_peft, run_mixed, write_adapter
from tests.families import write_family
from tests.gguf_files import decoded
from tests.isolation import ROOT
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, mean_error, random_prompt, run_together
from tests.quantized.llama_files import cached_gguf, quantize

# The K types need rows of whole 256s. The tokenizer has fewer tokens than the embedding, as most real ones do.
SIZES = {"vocab_size": 384, "hidden_size": 256, "intermediate_size": 512, "rms_norm_eps": 1e-5}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 5000.0}
GEMMA = SIZES | {"query_pre_attn_scalar": 64}
PHI = SIZES | {"original_max_position_embeddings": 64}
TRAINED = {"original_max_position_embeddings": 64, "factor": 8.0}
LLAMA3 = TRAINED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NARROW = {"hidden_size": 32, "intermediate_size": 32}
# A name in tests/families.py, what differs from it, and the converter's flags.
CASES = {
    "llama": ("llama", SIZES),
    "llama 3": ("llama", SIZES | {"rope_scaling": LLAMA3, "tie_word_embeddings": True, "head_dim": 128}),
    "llama with biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama with fused projections": ("llama", SIZES | {"attention_bias": True}, "--fuse-qkv"),
    "mistral": ("mistral without a window", SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES | {"head_dim": 128, "rope_scaling": TRAINED | {"rope_type": "yarn", "beta_fast": 8.0}}),
    "gemma2": ("gemma2", GEMMA | {"rope_theta": 10000.0}),
    "gemma2 27B": ("gemma2", GEMMA | NARROW | {"rope_theta": 1e4, "num_hidden_layers": 46, "query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3", GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 300.0}),
    "gemma3 27B": (
        "gemma3",
        GEMMA | NARROW | {"num_hidden_layers": 62, "sliding_window_pattern": 6, "query_pre_attn_scalar": 8},
    ),
    "phi3": ("phi3", PHI),
    "phi4 mini": ("phi4 mini", PHI),
    "gpt2": ("gpt2", {"vocab_size": 50257, "n_embd": 256, "n_head": 4, "n_ctx": 512, "layer_norm_epsilon": 1e-3}),
}
QUANTIZED = [name for name in CASES if "27B" not in name and "fused" not in name]
RECIPES = ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q5_K_M", "Q8_0", "IQ3_M", "IQ4_NL", "IQ4_XS", "TQ1_0"]
RECIPES += ["TQ2_0", "Q1_0", "Q2_0"]
REFERENCE = {"device": "cpu", "backend": "reference", "dtype": "float32"}
pytestmark = pytest.mark.usefixtures("convert")
PROMPT = random_prompt(0, 36)  # longer than the windows


@pytest.fixture(scope="module")
def root(tmp_path_factory, convert):
    """Each case's checkpoint is in the folder NAME, and its GGUF files are NAME-F32.gguf and so on."""
    root = tmp_path_factory.mktemp("families")
    sentences = pydoc_data.topics.topics["assignment"].splitlines()
    options = {"vocab_size": 380, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_prefix=root / "pieces", **options)
    for name, (family, overrides, *_) in CASES.items():
        folder = write_family(root / name, family, **overrides)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
        (folder / "tokenizer.json").unlink()
        shutil.copy(root / "pieces.model", folder / "tokenizer.model")
    (root / "gpt2/tokenizer.model").unlink()
    (root / "gpt2/tokenizer_config.json").unlink()
    shutil.copy(find_folder("openai-community/gpt2", weights=False) / "tokenizer.json", root / "gpt2")
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    (root / "qwen3/generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))

    for name, (_, _, *flags) in CASES.items():
        convert(root / name, root / f"{name}-F32.gguf", "F32", *flags)
    convert(root / "llama 3", root / "split.gguf", "F32", "--split-max-tensors", "8", "--no-tensor-first-split")
    wanted = [(name, "Q4_K_M") for name in QUANTIZED] + [("llama", recipe) for recipe in RECIPES]
    quantize(
        *((root / f"{name}-F32.gguf", root / f"{name}-{recipe}.gguf", recipe) for name, recipe in wanted),
        *((root / f"llama-{recipe}.gguf", root / f"llama-{recipe}-F32.gguf", "F32") for recipe in RECIPES),
    )
    return root


def with_weights_of(model, file):
    """Gives a model of `transformers` the file's matrices, as the `gguf` package names and decodes them."""
    reader = gguf.GGUFReader(file)
    architecture = reader.get_field("general.architecture").contents()
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(family, 32), {tensor.name: tensor for tensor in reader.tensors}
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2 and "lora_" not in name:
            name = name.removeprefix("base_model.model.").replace(".base_layer", "")
            stored = tensors[names.get_name(name, [".weight"])]
            weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                heads = weight.split(model.config.head_dim)
                weight = torch.cat([half for head in heads for half in (head[::2], head[1::2])])
            parameter.data.copy_(weight.T if architecture == "gpt2" and ".h." in name else weight)
    return model


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_gives_the_logprobs_of_the_original(root, name):
    (output,) = run_together(root / f"{name}-F32.gguf", [PROMPT], {"device": "cpu"}, max_tokens=2, **WHOLE_ROWS)
    assert max_error(load_transformers(root / name), output) < 3e-4


def test_longrope_takes_its_long_factors_for_a_long_context(root):
    settings = {"device": "cpu", "max_model_len": 2048}
    (output,) = run_together(root / "phi4 mini-F32.gguf", [random_prompt(0, 70)], settings, **WHOLE_ROWS)
    assert max_error(load_transformers(root / "phi4 mini"), output) < 3e-4


def test_the_converters_splits(root):
    (output,) = run_together(next(root.glob("split-00002-*")), [PROMPT], {"device": "cpu"}, **WHOLE_ROWS)
    assert max_error(load_transformers(root / "llama 3"), output) < 3e-4


def test_the_sampling_defaults_survive(root):
    defaults = find_model(root / "qwen3-F32.gguf").read_config().generation_defaults
    assert defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_gives_the_logprobs_of_its_decoded_weights(root, name):
    file = root / f"{name}-Q4_K_M.gguf"
    reference = with_weights_of(load_transformers(root / name), file)
    (output,) = run_together(file, [PROMPT], REFERENCE, max_tokens=2, **WHOLE_ROWS)
    assert max_error(reference, output) < 1e-3
    # The native kernels round the activations to 8 bits. That must cost far less than rounding the weights did.
    (output,) = run_together(file, [PROMPT], {"device": "cpu"}, max_tokens=2, **WHOLE_ROWS)
    assert mean_error(reference, output) < mean_error(load_transformers(root / name), output) / 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_has_the_weights_that_llama_cpp_decodes(root, recipe):
    ours, theirs = (find_model(root / f"llama-{recipe}{end}.gguf").open_weights() for end in ("", "-F32"))
    assert ours.quantization == f"GGUF {recipe}"
    for module, shape in {
        "embed_tokens": (384, 256),
        "lm_head": (384, 256),
        "layers.0.self_attn.k_proj": (128, 256),
        "layers.1.self_attn.v_proj": (128, 256),
        "layers.0.mlp.down_proj": (256, 512),
    }.items():
        expected = torch.cat(list(theirs.read(f"{module}.weight", shape)))
        # llama.cpp may fuse the product with the subtraction of a minimum, which saves it one rounding.
        np.testing.assert_allclose(decoded(ours, module, *shape), expected, rtol=0, atol=1e-7)


def test_an_adapter_for_the_original_model_applies(root, tmp_path):
    """It covers the embedding and the head too, so PEFT saves a copy of the original's, which is not quantized."""
    file, adapter = root / "llama-Q4_K_M.gguf", write_adapter(tmp_path, root / "llama", save_embedding_layers=True)
    (output,) = run_mixed(file, [PROMPT], [adapter], REFERENCE, max_tokens=2, **WHOLE_ROWS)
    assert max_error(with_weights_of(load_peft(root / "llama", adapter), file), output) < 1e-3


def test_the_usual_types_never_import_the_gguf_package(root):
    program = "import sys, asyncllm; asyncllm.AsyncLLM(sys.argv[1]).shutdown(); sys.exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, root / "llama-Q4_K_M.gguf"], cwd=ROOT, check=True)


def test_smollm2_answers_from_a_q4_k_m_file(real_model):
    folder = find_folder(real_model)
    file = cached_gguf(real_model, folder, "Q4_K_M")

    async def ask():
        async with AsyncLLM(str(file), device="cpu") as llm:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            prompt = llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            params = SamplingParams(temperature=0, max_tokens=60)
            return [output async for output in llm.generate(prompt, params)][-1]

    output = asyncio.run(ask())
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"
    # Rounding the activations moves a few tokens far, in llama.cpp too, so a mean needs some hundreds of them.
    text = find_model(file).load_tokenizer().encode(pydoc_data.topics.topics["assignment"])[:400]
    (output,) = run_together(file, [text], {"device": "cpu"}, max_tokens=8, prompt_logprobs=0)
    assert mean_error(with_weights_of(load_transformers(folder), file), output) < 0.1
