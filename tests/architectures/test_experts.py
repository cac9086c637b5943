"""What only models with experts can get wrong: their layouts on disk, their routers' precision, and bad input."""

import json
import logging
import shutil
from hashlib import sha256

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from asyncllm.checkpoints.rounding import ROUNDINGS
from asyncllm.models.decoder import Decoder
from asyncllm.models.layers.router import split_into_terms
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.worker import memory
from asyncllm.worker.quantization import apply_flag
from tests.architectures.cases import CASES
from tests.architectures.cases.dense import FULL, SLIDING
from tests.architectures.cases.experts import edit_tensors
from tests.architectures.harness import engine_args
from tests.architectures.test_dense_settings import read
from tests.oracle import mean_error, run_together, scored_tokens
from tests.worker.test_startup import assert_refused, edit_config

MIXTRAL, GEMMA = "Mixtral-8x7B-Instruct-v0.1", "gemma-4-26B-A4B-it"
MIXTRALS_EXPERTS = "model.layers.1.block_sparse_moe.experts"
# A change to one of these makes all that users have stored for that family unreachable.
DIGESTS = {
    "Qwen3-30B-A3B": "55c4d61dfd4b85ca",
    MIXTRAL: "b6c241f8b88089a0",
    "GLM-4.5-Air": "c98cd603e73029b3",
    "gpt-oss-20b": "19e13b7bee308774",
    "Laguna-XS.2": "b5002ecc7cf0395e",
    GEMMA: "dc5996684e78ae3e",
    "DeepSeek-V3": "6b957d9e642f0c65",
    "GLM-4.7-Flash": "02774a2dffc46211",
}


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written(name).folder, tmp_path / "copy")


def load(folder, dtype=torch.bfloat16, quantization=None, **options):
    stored, ops = FolderModel(folder), ReferenceOps(dtype)
    spec = ModelSpec(stored.read_config())
    loader = Loader(apply_flag(quantization, stored.open_weights(), spec, ops)[0], ops, 16, **options)
    return Decoder(spec, loader), loader


def digest_of(folder):
    load(folder, digest=(digest := xxhash.xxh3_128()))
    return digest.hexdigest()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (MIXTRAL, f"{MIXTRALS_EXPERTS}.7.w3.weight"),
        ("mixtral", "model.layers.1.mlp.experts.gate_up_proj"),
        ("Qwen3-30B-A3B", "model.layers.1.mlp.experts.127.up_proj.weight"),
        ("Laguna-XS.2", "model.layers.1.mlp.experts.e_score_correction_bias"),
        ("Laguna-XS.2", "model.layers.1.mlp.shared_expert.up_proj.weight"),
        ("laguna", "model.layers.1.mlp.shared_experts.up_proj.weight"),
    ],
)
def test_the_cases_have_both_layouts_and_all_spellings(written, name, tensor):
    assert tensor in load_file(written(name).folder / "model.safetensors")


@pytest.mark.parametrize("name", DIGESTS)
def test_each_family_keeps_its_key(name):
    assert sha256(read(name).describe_kv(64)).hexdigest()[:16] == DIGESTS[name]


def test_laguna_as_its_own_code_saves_it():
    """That code repeats the RoPE of the layers with a window, and fills in the share of a head that it turns."""
    ropes = CASES["Laguna-XS.2"].config["rope_parameters"]
    added = {"swa_rope_parameters": ropes[SLIDING], "moe_router_score_func": "sigmoid", "mlp_only_layers": [0, 2]}
    assert read("Laguna-XS.2", **added) == read("Laguna-XS.2")
    unsaid = {"rope_parameters": ropes | {SLIDING: {"rope_theta": 1e4}}}
    filled_in = {"rope_theta": 1e4, "partial_rotary_factor": 0.5}
    assert read("Laguna-XS.2", swa_rope_parameters=filled_in, **unsaid) == read("Laguna-XS.2", **unsaid)


def test_gpt_oss_names_no_dtype_and_is_not_widened_for_that():
    assert (read("gpt-oss-20b").dtype, read("gpt-oss-20b", torch_dtype="float32").dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize("name", ["mixtral", "laguna"])
def test_both_layouts_have_the_same_key(written, name, tmp_path):
    model = written(name)
    model.reference.save_pretrained(tmp_path)
    assert not any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert digest_of(tmp_path) == digest_of(model.folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        *(("gpt_oss", f"mlp.{one}") for one in ("router.weight", "router.bias", "experts.down_proj_bias")),
        *(("laguna", f"mlp.{one}") for one in ("gate.e_score_correction_bias", "experts.gate_up_proj")),
    ],
)
def test_the_key_covers_the_router_and_the_last_expert(written, copy_of, name, tensor):
    def change(tensors):
        tensors[f"model.layers.1.{tensor}"].view(-1)[-1] += 1

    edit_tensors(folder := copy_of(name), change)
    assert digest_of(folder) != digest_of(written(name).folder)


@pytest.mark.parametrize("quantization", [None, *ROUNDINGS])
def test_a_router_keeps_every_bit_whatever_the_rest_is_rounded_to(written, quantization):
    model = written("glm4_moe")
    part, theirs = load(model.folder, quantization=quantization)[0].layers[2].feed_forward, model.reference.model
    gate = theirs.layers[2].mlp.gate
    assert torch.equal(part.router.matrix.decode().double().unflatten(1, (3, -1)).sum(1), gate.weight.double())
    assert torch.equal(part.router.rule.choice_bias, gate.e_score_correction_bias)
    assert all(isinstance(stack.segments[0].format, Packed) == bool(quantization) for stack in (part.up, part.down))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_router_that_the_models_type_can_hold_costs_one_product(dtype):
    weights = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float() / 64
    assert len(split_into_terms(weights, dtype)) == 1


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_logits_that_would_tie_in_16_bits_still_choose(written, copy_of, backend):
    """Rounded, the router's rows are all the same, and then the first experts would always be chosen."""

    def answer(offsets):
        def change(tensors):
            router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
            router.copy_(router[0].bfloat16().float() * (1 + offsets[:, None]))

        edit_tensors(folder, change)
        args = engine_args(model, dtype="bfloat16", backend=backend)
        (output,) = run_together(folder, [model.prompt[:20]], args, max_tokens=1, prompt_logprobs=0)
        return torch.tensor([logprob for _, logprob in scored_tokens(output)[:-1]])

    model, folder = written(MIXTRAL), copy_of(MIXTRAL)
    tied, close, apart = (answer(torch.arange(8) * step) for step in (0, 2**-13, 2**-7))
    assert (close - apart).abs().max() < 0.05 < 0.2 < (close - tied).abs().max()


@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.05), ("fp8", 0.15)])
@pytest.mark.parametrize("name", ["gpt_oss", "laguna"])
def test_experts_are_rounded_as_they_load(written, name, quantization, bound):
    model = written(name)
    args = engine_args(model, dtype="float32", quantization=quantization)
    (output,) = run_together(model.folder, [model.prompt], args, max_tokens=2, prompt_logprobs=0)
    assert 1e-4 < mean_error(model.reference, output) < bound


@pytest.mark.parametrize("name", [MIXTRAL, "glm4_moe", "gpt_oss", "laguna", GEMMA])
def test_dummy_weights(written, copy_of, name):
    ((folder := copy_of(name)) / "model.safetensors").unlink()
    (output,) = run_together(folder, [[3, 4, 5]], engine_args(written(name), load_format="dummy"))
    assert all(-100 < logprob <= 0 for _, logprob in scored_tokens(output))


@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss", GEMMA])
def test_memory_and_progress_count_every_expert(written, name):
    advances = []
    model, loader = load(written(name).folder, torch.float32, advance=advances.append)
    parameters = written(name).reference.named_parameters()
    theirs = sum(
        one.numel() for name, one in parameters if one.dim() > 1 and not any(w in name for w in ("bias", "vis"))
    )
    assert sum(advances) == ModelSpec(model.config).matrix_elements == theirs
    assert loader.weight_bytes == pytest.approx(4 * theirs, rel=0.03)  # the routers are left out


def test_the_log_counts_the_experts_memory(written, caplog, monkeypatch):
    monkeypatch.setattr(memory, "GIB", 2**20)
    model = written(MIXTRAL)
    with caplog.at_level(logging.INFO):
        run_together(model.folder, [[3]], engine_args(model, dtype="float32"))
    mebibytes = float(caplog.text.partition("the weights take ")[2].split()[0])
    assert mebibytes == pytest.approx(4 * model.reference.num_parameters() / 2**20, rel=0.03)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (MIXTRAL, {"num_local_experts": 7}, "block_sparse_moe.experts has more than the 7 experts that config.json"),
        (MIXTRAL, {"num_local_experts": 9}, r"experts\.8 is missing: config.json gives a layer 9 experts, not 8"),
        ("mixtral", {"num_local_experts": 4}, "mlp.experts has more than the 4 experts"),
        ("gpt_oss", {"num_local_experts": 8}, r"experts\.6 is missing: config.json gives a layer 8 experts, not 6"),
        ("mixtral", {"intermediate_size": 64}, r"\(in \S+\.gate_up_proj\) has shape \[96, 64\].*needs \[64, 64\]"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts must be a positive integer"),
        ("mixtral", {"num_local_experts": 2000}, "num_local_experts is 2000, but a layer may have only 1024"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but there are only 8 experts"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob = False is not supported for mixtral"),
        ("mixtral", {"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid' is not supported"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size = 64 is not supp"),
        ("qwen3_moe", {"mlp_only_layers": 3}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"mlp_only_layers": []}, r"layers\.3\.mlp\.gate\.weight is missing"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
        ("glm4_moe", {"topk_method": "group_limited_greedy"}, "topk_method = 'group_limited_greedy' is not supported"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func = 'softmax' is not supported for glm4_moe"),
        ("glm4_moe", {"moe_layer_freq": 2}, "moe_layer_freq = 2 is not supported"),
        ("glm4_moe", {"n_group": 5}, "n_group is 5, but 16 experts make no such groups"),
        ("glm4_moe", {"n_group": 16}, "n_group is 16, but 16 experts make no such groups"),
        ("glm4_moe", {"topk_group": 5}, "topk_group is 5, but n_group is only 4"),
        ("glm4_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but there are only 8 experts"),
        ("glm4_moe", {"n_shared_experts": -1}, "n_shared_experts must be"),
        ("glm4_moe", {"n_shared_experts": 0}, "shared_experts is in the checkpoint, but config.json gives no shared"),
        ("glm4_moe", {"routed_scaling_factor": "2"}, "routed_scaling_factor must be a positive number"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit must be a positive number"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input = True is not"),
        ("laguna", {"swa_attention_sink_enabled": True}, "swa_attention_sink_enabled = True is not supported"),
        ("laguna", {"moe_router_use_sigmoid": False}, "moe_router_use_sigmoid = False is not supported"),
        ("laguna", {"moe_router_score_func": "sqrtsoftplus"}, "moe_router_score_func = 'sqrtsoftplus' is not supp"),
        ("laguna", {"swa_rope_parameters": {"rope_theta": 5e4}}, "swa_rope_parameters = .* is not supported"),
        ("laguna", {"rope_parameters": {FULL: {"rope_theta": 5e5}}}, "no settings for sliding_attention, .* layer 0"),
        ("laguna", {"gating": "per-token"}, "gating = 'per-token' is not supported"),
        ("laguna", {"mlp_layer_types": ["dense"]}, "mlp_layer_types must be dense or sparse, 3 times"),
        ("laguna", {"moe_routed_scaling_factor": -1}, "moe_routed_scaling_factor must be a positive number"),
    ],
)
def test_bad_settings(copy_of, name, changes, message):
    assert_refused(edit_config(copy_of(name), **changes), message, max_model_len=64)


def test_gemma_needs_the_settings_of_its_experts(copy_of):
    text = json.loads(((folder := copy_of(GEMMA)) / "config.json").read_text())["text_config"]
    assert_refused(edit_config(folder, text_config=text | {"top_k_experts": None}), "top_k_experts must be a positive")


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        (f"{MIXTRALS_EXPERTS}.3.", rf"^{MIXTRALS_EXPERTS}\.3 is missing"),
        (f"{MIXTRALS_EXPERTS}.3.w2", rf"tensor {MIXTRALS_EXPERTS}\.3\.w2\.weight is missing"),
        (MIXTRALS_EXPERTS, r"tensor model\.layers\.1\.block_sparse_moe\.experts\.0\.w1\.weight is missing"),
        ("layers.1.block_sparse_moe.gate", r"tensor model\.layers\.1\.block_sparse_moe\.gate\.weight is missing"),
    ],
)
def test_a_missing_tensor_is_named_as_the_checkpoint_would_name_it(copy_of, gone, message):
    edit_tensors(folder := copy_of(MIXTRAL), lambda tensors: [tensors.pop(one) for one in [*tensors] if gone in one])
    assert_refused(folder, message, max_model_len=64)


@pytest.mark.parametrize(
    ("tensor", "kept", "message"),
    [
        ("down_proj", (slice(7),), "has [78] experts, but another beside it has [78]"),
        ("gate_up_proj", (slice(None), slice(191)), "which gate and up can't share evenly"),
    ],
)
def test_stacked_tensors_that_make_no_sense(copy_of, tensor, kept, message):
    name = f"model.layers.1.mlp.experts.{tensor}"
    edit_tensors(folder := copy_of("mixtral"), lambda tensors: tensors.update({name: tensors[name][kept].contiguous()}))
    assert_refused(folder, message, max_model_len=64)
