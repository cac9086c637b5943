"""What latent attention has beyond the checks of every family: its cache, its quantized forms and its settings."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncEngineArgs, AsyncLLM, StartupError
from asyncllm.checkpoints.head_matrices import HeadMatrices
from asyncllm.cli.check import _time_prefill
from asyncllm.models.config import ModelConfig
from asyncllm.models.latent_config import LatentConfig
from asyncllm.models.stored import FolderModel
from tests.architectures.harness import MAX_ERROR, engine_args, error_against_transformers
from tests.lmcache_server import real_tcp_server, real_zmq_server
from tests.oracle import finish, scored_tokens
from tests.worker.test_startup import edit_config

EXPANSION = "model.layers.{}.self_attn.kv_b_proj"


def engine(written, **others):
    return AsyncLLM(str(written.folder), **engine_args(written, dtype="bfloat16", kv_chunk_size=32, **others))


async def test_a_store_holds_only_the_latent_and_the_rotary_key(written, tmp_path):
    async with engine(written("DeepSeek-V3"), kv_store=tmp_path.as_uri()) as llm:
        await finish(llm, written("DeepSeek-V3").prompt[:97], max_tokens=1)
    sizes = [file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()]
    chunk = 2 * 32 * (512 + 64) * 2  # layers, tokens, values and their bytes
    assert sum(chunk < size < chunk + 256 for size in sizes) == 3
    assert sum(sizes) < 3 * chunk + 4096


async def test_the_store_check_counts_those_bytes(written):
    model = written("deepseek_v3")
    speed = await _time_prefill(AsyncEngineArgs(str(model.folder), **engine_args(model, dtype="bfloat16")))
    assert speed.token_bytes == 2 * (32 + 12) * 2


@pytest.mark.parametrize("server", [real_tcp_server, real_zmq_server])
async def test_a_real_lmcache_server_gives_the_same_bits(written, server, certain_hits):
    model, outputs = written("GLM-4.7-Flash"), []
    with server() as running:
        for _ in range(2):
            async with engine(model, kv_store=running.url) as llm:
                outputs.append(await finish(llm, model.prompt))
    assert [output.num_cached_tokens for output in outputs] == [0, 96]
    assert scored_tokens(outputs[0]) == scored_tokens(outputs[1])


def test_sharing_with_vllm_is_refused(written, mock_server):
    with pytest.raises(StartupError, match=r"vLLM for deepseek_v3 models.*kv_share_with_vllm"):
        engine(written("deepseek_v3"), kv_store=mock_server.url, kv_share_with_vllm=True, kv_hash_algorithm="sha256")


def in_fp8_blocks(weight):
    """As DeepSeek stores it. Gives the module's tensors, the settings, and the weights that they stand for."""
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    scales *= 1 + torch.arange(scales.numel()).view_as(scales) / 7  # so that no two blocks could share one
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    tensors = {"weight": codes.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, settings, (codes.float() * scales).view_as(weight)


def in_gptq_order(weight):
    """8 bits, in groups of inputs that are not neighbours."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs, dtype=torch.int32) % 4
    scales = (weight.abs().view(outputs, -1, 4).amax(1) / 126).half()
    codes = (weight / scales[:, groups]).round()
    tensors = {"qweight": (codes + 128).to(torch.uint8).view(torch.int32).T, "scales": scales.T, "g_idx": groups}
    tensors["qzeros"] = torch.full((4, outputs), 127, dtype=torch.uint8).view(torch.int32)
    settings = {"quant_method": "gptq", "bits": 8, "group_size": inputs // 4, "desc_act": True}
    return tensors, settings, codes * scales[:, groups]


# The CPU kernels round the activations for integer weights, which would hide a small mistake.
@pytest.mark.parametrize(("quantize", "backend"), [(in_fp8_blocks, "auto"), (in_gptq_order, "reference")])
def test_a_quantized_kv_b_proj(written, tmp_path, quantize, backend):
    """A head has 192 key rows and 256 value rows, so blocks of 128 straddle its halves."""
    floats = written("GLM-4.7-Flash")
    model = floats._replace(folder=shutil.copytree(floats.folder, tmp_path / "model"))
    model = model._replace(reference=copy.deepcopy(floats.reference))
    tensors = load_file(floats.folder / "model.safetensors")
    for module in map(EXPANSION.format, range(2)):
        parts, settings, decoded = quantize(tensors.pop(f"{module}.weight"))
        tensors |= {f"{module}.{name}": part.contiguous() for name, part in parts.items()}
        model.reference.get_submodule(module).weight.data = decoded
    save_file(tensors, model.folder / "model.safetensors")
    edit_config(model.folder, quantization_config=settings)
    assert error_against_transformers(model, backend=backend) < MAX_ERROR
    heads = HeadMatrices(FolderModel(model.folder).open_weights(), module, 2, 192, 256, 512)
    assert heads.quantized("v_b_proj.1", 256, 512), "the value half stays as small as it is stored"


@pytest.mark.parametrize(("rounding", "bound"), [("int8", 0.4), ("fp8", 1.2)])
def test_rounding_at_the_start(written, rounding, bound):
    """In a dense model, since the least error may change a router's choice."""
    assert MAX_ERROR < error_against_transformers(written("deepseek_v3-dense"), quantization=rounding) < bound


@pytest.mark.parametrize("field", LatentConfig._fields)
def test_each_setting_changes_the_key(written, field):
    config = ModelConfig.read(written("deepseek_v3").folder)
    other = copy.copy(config)
    vars(other)["latent"] = config.latent._replace(**{field: 7})
    assert other.describe_kv(64) != config.describe_kv(64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": None}, "kv_lora_rank must be a positive integer, not None"),
        ({"q_lora_rank": "40"}, "q_lora_rank must be a positive integer"),
        ({"qk_rope_head_dim": 0}, "qk_rope_head_dim must be a positive integer"),
        ({"kv_lora_rank": 8}, r"kv_lora_rank \(8\) must be at least qk_rope_head_dim \(12\)"),
        ({"kv_lora_rank": 34}, "their sum a multiple of 4"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": "1"}}, "mscale_all_dim must be"),
        ({"scoring_func": "softmax"}, "scoring_func = 'softmax' is not supported"),
        ({"q_lora_rank": None}, r"layers.0.self_attn.q_proj.weight is missing"),
        ({"v_head_dim": 28}, r"layers.0.self_attn.kv_b_proj.weight has shape \[132, 32\].*\[144, 32\]"),
    ],
)
def test_bad_settings_are_named(written, tmp_path, changes, message):
    folder = shutil.copytree(written("deepseek_v3").folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    with pytest.raises(StartupError, match=message):
        AsyncLLM(str(folder), device="cpu", max_model_len=64)
