"""What a config alone decides. tests/quantized/schemes has the tensors."""

import json
import re

import pytest

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.schemes.config import find_scheme
from asyncllm.config.quantization import NAMES, check_agreement
from asyncllm.models.stored import FolderModel
from tests.servers import CLOSED_ADDRESS
from tests.tiny_models import TINY_CONFIG, write_tiny_llama

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
SHARING = {"kv_store": f"lm://{CLOSED_ADDRESS}", "kv_share_with_vllm": True, "kv_hash_algorithm": "sha256_cbor"}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


def transformed(location):
    return compressed() | {"transform_config": {"config_groups": {"R": {"apply": [{"location": location}]}}}}


def configured(folder, settings, key="quantization_config"):
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | {key: settings}))
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("awq", "must be a JSON object"),
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes' is not supported: it must be one of auto"),
        ({"load_in_4bit": True}, "has no quant_method: only auto-round, awq"),
        (AWQ | {"version": "GEMV"}, "version = 'gemv'"),
        (AWQ | {"format": "llm-awq"}, "version = 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (GPTQ | {"bits": 5}, "bits = 5"),
        (GPTQ | {"bits": "4"}, "Expected `int`, got `str` - at `$.bits`"),
        (GPTQ | {"bits": 3, "sym": False}, "sym = False"),
        (GPTQ | {"group_size": 100}, "group_size = 100"),
        (GPTQ | {"group_size": 0}, "group_size = 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format = True"),
        (GPTQ | {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        (GPTQ | {"dynamic": {"+:.*up.*": {"adapter": {"rank": 8}}}}, "adapter = {"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format = 'mlx'"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"data_type": "mx_fp"}}}, "data_type = 'mx_fp'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config = {"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "`$.weight_block_size[0]`"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, "quant_algo = 'W4A16_AWQ'"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale = True"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "Q"}}}, "algo = 'Q'"),
        (compressed() | {"format": "marlin-24"}, "format = 'marlin-24'"),
        (compressed() | {"format": "dense"}, "format = 'dense'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format = 'sparse-24"),
        (transformed("input"), "transform_config.location = 'input'"),
        (compressed(type="codebook"), "type = 'codebook'"),
        (compressed(type="float", num_bits=6), "the weights' type = 'fp6'"),
        (compressed(type="float", symmetric=False), "symmetric = False"),
        (compressed(num_bits=5, group_size=48), "group_size = 48"),
        (compressed(dynamic=True), "dynamic = True"),
        (compressed(strategy="block"), "strategy = 'block' is not supported: its size is missing"),
    ],
)
def test_what_would_change_the_answers_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(StartupError, match=f"^config.json: quantization_config.*{re.escape(message)}"):
        find_scheme(configured(tmp_path, settings))


@pytest.mark.parametrize(
    "settings",
    [
        transformed("weight_input"),
        compressed(actorder="weight") | {"quantization_status": "frozen", "kv_cache_scheme": {"num_bits": 8}},
        compressed() | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}, "transform_config": None},
    ],
)
def test_what_cannot_change_them_is_accepted(tmp_path, settings):
    assert find_scheme(configured(tmp_path, settings)).name == "compressed-tensors INT4"


@pytest.mark.parametrize("method", ["modelopt_fp4", None])
def test_the_other_names_for_modelopt(tmp_path, method):
    assert find_scheme(configured(tmp_path, MODELOPT | {"quant_method": method})).name == "ModelOpt NVFP4"


def test_the_other_places_in_config_json(tmp_path):
    assert find_scheme(configured(tmp_path, {"quantization_config": AWQ}, "text_config")).name == "AWQ INT4"
    assert find_scheme(configured(tmp_path, compressed(), "compression_config")).name == "compressed-tensors INT4"


def test_a_quantizers_own_file_counts_unless_the_weights_are_floats(tmp_path):
    (configured(tmp_path, None) / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(StartupError, match=r"^hf_quant_config\.json: quant_algo = 'W4A8_AWQ'"):
        FolderModel(tmp_path).read_quantization()
    assert FolderModel(write_tiny_llama(tmp_path)).read_quantization() is None


@pytest.mark.parametrize(
    ("stored", "agreeing"),
    [
        (None, "int8 fp8"),
        ("AWQ INT4", "awq auto_awq awq_marlin"),
        ("auto-round GPTQ INT8", "int8 gptq auto_gptq gptq_marlin auto-round inc"),
        ("ModelOpt FP8", "fp8 fbgemm_fp8 modelopt modelopt_mixed"),
        ("ModelOpt NVFP4", "modelopt modelopt_mixed modelopt_fp4"),
        ("compressed-tensors MXFP4", "compressed-tensors mxfp4"),
        ("GGUF Q4_K_M", "gguf"),
    ],
)
def test_a_name_must_agree_with_the_checkpoint(stored, agreeing):
    for name in agreeing.split():
        check_agreement(name, stored, False)
    for name in NAMES.keys() - agreeing.split():
        with pytest.raises(StartupError, match=f"'{name}', but the checkpoint is {stored or 'not quantized'}"):
            check_agreement(name, stored, False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"quantization": "int8"}, "quantization is 'int8', but the checkpoint is AWQ INT4"),
        ({"quantization": "quark"}, "quantization must be int8, fp8, .*'quark'"),
        ({"load_format": "dummy"}, "load_format dummy makes floats, but the checkpoint is AWQ INT4"),
        (SHARING, r"can't share KV with vLLM when the weights are AWQ INT4"),
    ],
)
def test_settings_that_do_not_suit_a_quantized_checkpoint(tmp_path, args, message):
    with pytest.raises(StartupError, match=message):
        AsyncLLM(configured(write_tiny_llama(tmp_path), AWQ), device="cpu", **args)
