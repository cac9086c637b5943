"""The families of tests/architectures, through llama.cpp's own converter and quantizer, against `transformers`."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

from asyncllm.models.stored import find_model
from tests.architectures.adapters import assert_agrees_with_peft, write_adapter
from tests.architectures.cases.experts import edit_tensors
from tests.architectures.harness import MAX_ERROR, error_against_transformers
from tests.quantized.gguf_cases import CASES, prompt_logprobs
from tests.quantized.llama_files import quantize

REFERENCE = {"backend": "reference", "dtype": "float32"}
QUANTIZED = [(name, "Q4_K_M") for name in ("qwen3_moe", "deepseek_v3", "small gemma4", "gemma4 with experts")]
QUANTIZED += [("qwen3_moe", "IQ3_M"), ("gpt_oss", "MXFP4_MOE"), ("glm4_moe with a QK norm", "Q8_0")]
# In Q4_K, several value heads share a block of `ssm_out`. In Q8_0, each has its own.
QUANTIZED += [("qwen3_5", "Q4_K_M"), ("qwen3_5", "Q8_0"), ("qwen3_next", "Q4_K_M"), ("lfm2_moe", "Q8_0")]


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_gives_the_logprobs_of_the_original(converted, name):
    assert error_against_transformers(converted(name)) < MAX_ERROR


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "small gemma4", "qwen3_5"])
def test_the_converter_may_fuse_projections(converted, name):
    assert error_against_transformers(converted(name, "F32", "--fuse-qkv")) < MAX_ERROR


@pytest.fixture(scope="module")
def quantized(converted, tmp_path_factory):
    """For each of QUANTIZED: its file, and the float file that llama.cpp decodes that to."""
    folder, jobs = tmp_path_factory.mktemp("quantized"), []
    files = {key: (folder / f"{index}.gguf", folder / f"{index}-F32.gguf") for index, key in enumerate(QUANTIZED)}
    for (name, recipe), (file, decoded) in files.items():
        jobs += [(converted(name).folder, file, recipe), (file, decoded, "F32")]
    quantize(*jobs)
    return files


@pytest.mark.parametrize(("name", "recipe"), QUANTIZED)
def test_a_quantized_model_gives_the_logprobs_of_what_llama_cpp_decodes(converted, quantized, name, recipe):
    case, (file, decoded) = converted(name), quantized[name, recipe]
    assert find_model(file).read_quantization() == f"GGUF {recipe}"
    expected = prompt_logprobs(case, decoded)
    assert np.abs(prompt_logprobs(case, file, **REFERENCE) - expected).max() < MAX_ERROR
    # The native kernels round the activations to 8 bits, which now and then changes a token's choice of experts.
    assert np.median(np.abs(prompt_logprobs(case, file) - expected)) < 0.05


def with_codes(case, folder, convert, settings, encode):
    """`encode` puts random codes into the checkpoint's tensors, and gives the reference their values."""
    reference, folder = copy.deepcopy(case.reference), shutil.copytree(case.folder.parent, folder / "model")
    with torch.no_grad():
        edit_tensors(folder, lambda tensors: encode(tensors, reference))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return case._replace(folder=convert(folder, folder / "codes.gguf", "F32"), reference=reference)


def random_bytes(first, end, *shape):
    return torch.randint(first, end, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


def test_gpt_oss_keeps_its_mxfp4(converted, convert, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def encode(tensors, reference):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = random_bytes(0, 256, experts, outputs, inputs // 32, 16)
            scales = tensors[f"{name}_scales"] = random_bytes(121, 124, experts, outputs, inputs // 32)
            reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))

    case = with_codes(converted("gpt_oss"), tmp_path, convert, {"quant_method": "mxfp4"}, encode)
    assert find_model(case.folder).read_quantization() == "GGUF MXFP4_MOE"
    assert error_against_transformers(case, **REFERENCE) < MAX_ERROR


@pytest.mark.parametrize("name", ["laguna", "gemma4 with experts"])
def test_each_expert_in_nvfp4_has_its_own_scale(converted, convert, tmp_path, name):
    from transformers.integrations.mxfp4 import FP4_VALUES

    def encode(tensors, reference):
        for path, experts in reference.named_modules():
            if not path.endswith(".experts"):
                continue
            for stale in [stored for stored in tensors if stored.startswith(path) and "_proj" in stored]:
                del tensors[stale]
            stacks = (*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)
            for number, (role, stack) in enumerate(zip(("gate", "up", "down"), stacks, strict=True)):
                codes = random_bytes(0, 16 - number, *stack.shape)
                scales = random_bytes(48, 64, *stack.shape[:2], stack.shape[2] // 16).view(torch.float8_e4m3fn)
                global_scales = 1 / (15 + number + 4 * torch.arange(len(stack)))
                values = torch.tensor(FP4_VALUES)[codes.long()] * scales.float().repeat_interleave(16, dim=2)
                stack.copy_(values * global_scales[:, None, None])
                for at, own in enumerate(codes):
                    module = f"{path}.{at}.{role}_proj"
                    tensors[f"{module}.weight"] = own[:, 0::2] | own[:, 1::2] << 4
                    tensors[f"{module}.weight_scale"] = scales[at].clone()
                    tensors[f"{module}.weight_scale_2"] = global_scales[at].clone()

    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    case = with_codes(converted(name), tmp_path, convert, settings, encode)
    assert find_model(case.folder).read_quantization() == "GGUF NVFP4"
    assert error_against_transformers(case, **REFERENCE) < MAX_ERROR


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3", "gemma4 with experts", "qwen3_5", "qwen3_next"])
def test_an_adapter_for_the_original_model_applies(converted, tmp_path, name):
    case = converted(name)
    assert_agrees_with_peft(case, [write_adapter(tmp_path, case._replace(folder=case.folder.parent))])
