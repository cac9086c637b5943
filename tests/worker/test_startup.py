"""What can't be served is refused at start, in one line that names the cause."""

import json
import logging
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.engine import build_offload
from asyncllm.models.config import ModelConfig
from asyncllm.ops import select
from asyncllm.ops.errors import UnsupportedError
from tests.models.test_against_transformers import rewrite_weights
from tests.oracle import run_together, scored_tokens
from tests.tiny_models import write_tiny_llama


def assert_refused(folder, message, **engine_args):
    with pytest.raises(StartupError, match=message) as refusal:
        AsyncLLM(str(folder), **{"device": "cpu"} | engine_args)
    assert "\n" not in str(refusal.value)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "is not supported"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE kind 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "needs 'low_freq_factor'"),
        ({"rope_scaling": {"factor": 2}}, "name no kind"),
        ({"partial_rotary_factor": 1.5}, "would rotate 96"),
        ({"hidden_size": None}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "4 attention heads can't share 3"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[96, 64\].*\[128, 64\]"),
        ({"num_hidden_layers": 3}, "tensor model.layers.2.input_layernorm.weight is missing"),
    ],
)
def test_configs(tmp_path, changes, message):
    assert_refused(edit_config(write_tiny_llama(tmp_path), **changes), message)


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"device": "tpu"}, "device must be"),
        ({"backend": "fast"}, "backend must be"),
        ({"backend": "reference", "exact": True}, "not exact"),
        ({"load_format": "pt"}, "load_format must be"),
        ({"max_model_len": 5000}, "5000.*4096"),
        ({"block_size": 8}, "16"),
        ({"kv_cache_memory_bytes": 1000}, "1000.*16384"),
        ({"kv_cache_memory_bytes": 2**60}, "memory"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "at least 4096"),
    ],
)
def test_settings(tiny_model, engine_args, message):
    assert_refused(tiny_model, message, **engine_args)


def test_an_untied_model_without_a_head(tmp_path):
    folder = write_tiny_llama(tmp_path)
    rewrite_weights(folder, lambda weights: {name: one for name, one in weights.items() if name != "lm_head.weight"})
    assert_refused(folder, "tensor lm_head.weight is missing")


def test_integer_weights(tmp_path):
    folder = write_tiny_llama(tmp_path)
    rewrite_weights(folder, lambda weights: {name: one.to(torch.int8) for name, one in weights.items()})
    assert_refused(folder, "is I8")


def test_damaged_or_missing_files(tmp_path):
    folder = write_tiny_llama(tmp_path)
    weights, file = load_file(folder / "model.safetensors"), folder / "model.safetensors"
    save_file({"model.norm.weight": weights["model.norm.weight"]}, folder / "a.safetensors")
    content = file.read_bytes()
    file.unlink()
    assert_refused(folder, "only safetensors are loaded")
    file.write_bytes(content[:-100])
    assert_refused(folder, "can't read .*model.safetensors")

    file.unlink()
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(weights, "b.safetensors")}))
    assert_refused(folder, "shard b.safetensors, named by the index, is missing")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(weights, "a.safetensors")}))
    assert_refused(folder, "embed_tokens.weight is missing from a.safetensors")

    (folder / "config.json").write_text("{")
    assert_refused(folder, "not valid JSON")
    assert_refused(folder / "absent", "is not a folder")


def test_every_eos_id_and_the_sampling_defaults_are_read(tmp_path):
    folder = write_tiny_llama(tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 7], "top_p": 0.9, "max_new_tokens": 5}')
    config = ModelConfig.read(folder)
    assert (config.eos_token_ids, config.generation_defaults) == ({0, 2, 7}, {"top_p": 0.9, "max_tokens": 5})


def test_sampling_defaults_that_no_request_could_use(tmp_path):
    (write_tiny_llama(tmp_path) / "generation_config.json").write_text('{"temperature": 3}')
    assert_refused(tmp_path, "generation_config.json: temperature.*--generation-config vllm")
    llm = AsyncLLM(str(tmp_path), generation_config="vllm", disable_log_stats=True, max_model_len=-1)
    llm.shutdown()
    assert (llm.generation_defaults, llm.max_model_len) == ({}, 4096)


def test_a_cached_model_is_found_without_the_hub(real_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    assert (find_folder(real_model) / "model.safetensors").exists()


def test_dummy_weights_need_no_file_and_follow_the_seed(tmp_path):
    (write_tiny_llama(tmp_path) / "model.safetensors").unlink()
    first, again, other = (
        scored_tokens(run_together(tmp_path, [[5, 6]], {"load_format": "dummy", "seed": seed})[0]) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_fingerprint_follows_all_that_shapes_the_kv_and_nothing_else(tmp_path, monkeypatch):
    def fingerprint(folder, **engine_args):
        llm = AsyncLLM(str(folder), device="cpu", kv_store="mem://", **engine_args)
        llm.shutdown()
        return digests.pop()

    digests = []
    monkeypatch.setattr(
        build_offload, "SealedFormat", lambda spec, *_: (digests.append(spec.model), SealedFormat(spec))[1]
    )

    def tiny(name, **config):
        return write_tiny_llama(tmp_path / name, **config)

    def nudge(weights):
        weights["model.layers.1.self_attn.v_proj.weight"][-1, -1] += 1
        return weights

    base = fingerprint(tiny("base"))
    assert fingerprint(tiny("moved", eos_token_id=5), max_model_len=64, block_size=32, backend="reference") == base
    assert fingerprint(tiny("spelt", rope_parameters={"rope_theta": 10000.0, "rope_type": "default"})) == base
    rewrite_weights(tiny("nudged"), nudge)
    others = [
        fingerprint(tmp_path / "nudged"),
        fingerprint(tmp_path / "base", dtype="float16"),
        fingerprint(tiny("theta", rope_theta=20000)),
        fingerprint(tiny("scaled", rope_scaling={"type": "linear", "factor": 2})),
        fingerprint(tiny("eps", rms_norm_eps=1e-3)),
    ]
    assert len({base, *others}) == 6


def test_without_native_kernels_the_reference_serves_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr("asyncllm.ops.cpu.library.is_built", lambda: False)
    with caplog.at_level(logging.WARNING):
        assert select.select_ops("auto", torch.device("cpu"), torch.bfloat16).name == "reference"
    assert "NOT BUILT" in caplog.text


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_torch_cannot_use_is_no_reason_to_run_on_the_cpu(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(select, "_has_gpu", lambda: True)
    with pytest.raises(UnsupportedError, match=r"CUDA is not usable.*--device cpu"):
        select.select_device(device)


def test_a_missing_cuda_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("asyncllm.ops.cuda.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UnsupportedError, match=r"needs triton.*cuda extra"):
        select.select_ops("auto", torch.device("cuda", 0), torch.bfloat16)
