"""What the families with recurrent layers have beyond the checks of every family."""

import dataclasses
import shutil
from hashlib import sha256

import pytest
import torch
import xxhash

from asyncllm import AsyncLLM, StartupError
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.reference.backend import ReferenceOps
from tests.architectures.cases.dense import FULL
from tests.architectures.cases.experts import edit_tensors
from tests.architectures.cases.hybrid import CONV, LINEAR
from tests.architectures.harness import MAX_ERROR, engine_args, error_against_transformers
from tests.architectures.test_dense_settings import read
from tests.engine.test_encode import encode
from tests.oracle import WHOLE_ROWS, random_prompt, run_together, scored_tokens

LONG = 2000
DELTA_NET = "model.layers.0.linear_attn."
# A change to one of these makes all that users have stored for that family unreachable.
DIGESTS = {
    "LFM2-1.2B": "eaee414b2b13f4ca",
    "LFM2-8B-A1B": "a681ae356a038f83",
    "Qwen3.5-0.8B": "bd5d3707c61f884a",
    "Qwen3.5-35B-A3B": "4b97032e26f1f8b5",
    "Qwen3-Next-80B-A3B-Instruct": "ec8a045b7884322a",
}


@pytest.mark.parametrize("name", ["lfm2", "lfm2_moe", "qwen3_5", "Qwen3.5-0.8B", "qwen3_5_moe", "qwen3_next"])
def test_a_long_text_agrees_with_transformers(written, name):
    model = written(name)._replace(prompt=random_prompt(1, LONG))
    assert error_against_transformers(model, max_num_batched_tokens=300) < 1e-4


@pytest.mark.parametrize(("name", "least"), [("qwen3_5", 0.01), ("Qwen3.5-0.8B", 0.1)])
def test_the_seeded_state_remembers_for_hundreds_of_tokens(written, name, least):
    """Or else a long text could not show a state that is lost, or that drifts. Longer keys remember more."""
    model, tokens = written(name).reference.get_decoder(), torch.tensor([random_prompt(1, 600)])
    with torch.no_grad():
        layer, x = model.layers[0], model.layers[0].input_layernorm(model.embed_tokens(tokens))
        whole, end = (layer.linear_attn(one)[0, -1] for one in (x, x[:, 300:]))
    assert (whole - end).abs().max() > least


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
async def test_embeddings_agree_with_transformers(written, name, tmp_path):
    """The model is saved without its head, as embedding models are."""
    model = written(name)
    with torch.no_grad():
        states = model.reference.model(torch.tensor([model.prompt])).last_hidden_state[0]
    model.reference.model.save_pretrained(shutil.copytree(model.folder, tmp_path / "bare"))
    async with AsyncLLM(str(tmp_path / "bare"), **engine_args(model, max_num_batched_tokens=23)) as llm:
        for kind, expected in [("LAST", states[-1]), ("MEAN", states.mean(0))] * 2:  # the second time, with a cache
            output = await encode(llm, model.prompt, pooling_type=kind, use_activation=False)
            torch.testing.assert_close(output.outputs.data, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "rounding", "bound"), [("lfm2", "int8", 0.4), ("qwen3_5", "int8", 0.8), ("qwen3_5", "fp8", 1.6)]
)
def test_rounding_at_the_start(written, name, rounding, bound):
    assert MAX_ERROR < error_against_transformers(written(name), quantization=rounding) < bound


@pytest.mark.parametrize("name", ["lfm2_moe", "qwen3_5_moe"])
def test_dummy_weights_give_finite_logprobs(written, name, tmp_path):
    folder = shutil.copytree(written(name).folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (output,) = run_together(folder, [[5, 6, 7]], engine_args(written(name), load_format="dummy"), **WHOLE_ROWS)
    assert all(torch.from_numpy(logprob.row).isfinite().all() for _, logprob in scored_tokens(output))


def load(folder):
    """In bfloat16. Gives the first layer's mixer, and the digest of the weights."""
    stored, digest = FolderModel(folder), xxhash.xxh3_128()
    loader = Loader(stored.open_weights(), ReferenceOps(torch.bfloat16), 16, digest)
    return Decoder(ModelSpec(stored.read_config()), loader).layers[0].mixer, digest.hexdigest()


def test_a_fine_tune_whose_names_repeat_their_prefix_has_the_same_weights(written, tmp_path):
    def repeat(tensors):
        for name in list(tensors):
            tensors[name.replace("language_model.", "language_model." * 3)] = tensors.pop(name)

    folder = shutil.copytree(written("Qwen3.5-0.8B").folder, tmp_path / "model")
    edit_tensors(folder, repeat)
    assert load(folder)[1] == load(written("Qwen3.5-0.8B").folder)[1]


def test_decays_keep_the_precision_that_they_are_stored_in(written):
    (mixer, _), theirs = load(written("qwen3_5").folder), written("qwen3_5").reference.model.layers[0].linear_attn
    assert torch.equal(mixer.rule.time_bias, theirs.dt_bias)
    torch.testing.assert_close(mixer.rule.rates, -theirs.A_log.exp(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        *(("qwen3_5", DELTA_NET + one) for one in ("A_log", "dt_bias", "conv1d.weight", "norm.weight")),
        *(("lfm2-biased", f"model.layers.0.conv.conv.{one}") for one in ("weight", "bias")),
    ],
)
def test_the_last_bit_of_a_small_tensor_changes_the_key(written, name, tensor, tmp_path):
    folder = shutil.copytree(written(name).folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors[tensor].view(torch.int32).view(-1)[-1].bitwise_xor_(1))
    assert load(folder)[1] != load(written(name).folder)[1]


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_each_setting_changes_the_key(name):
    config = read(name)
    for field in config.recurrent._fields:
        changed = dataclasses.replace(config, recurrent=config.recurrent._replace(**{field: 7}))
        assert changed.describe_kv(64) != config.describe_kv(64), field


@pytest.mark.parametrize("name", DIGESTS)
def test_each_family_keeps_its_key(written, name):
    assert sha256(ModelConfig.read(written(name).folder).describe_kv(64)).hexdigest()[:16] == DIGESTS[name]


def test_the_published_4b_has_the_expected_state_and_cost():
    """Its other sizes are the family's defaults."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16}
    config = {"model_type": "qwen3_5_text", "vocab_size": 248320} | sizes
    spec = ModelSpec(ModelConfig.from_settings(config, None, read("qwen3_5").pooling))
    layout, matrices = spec.kv_layout(16, torch.bfloat16), 32 * 128 * 128
    assert (layout.state_floats, layout.token_bytes) == (24 * (matrices + 3 * 8192), 32 * 1024)
    assert spec.cost.per_token == spec.matrix_elements - spec.table_elements + 24 * 4 * matrices
    assert spec.cost.per_key == ((32768, 8 * 2 * 16 * 256),)


@pytest.mark.parametrize(
    ("changes", "width"),
    [
        ({"block_ff_dim": 6656}, 4608),  # LFM2-350M
        ({"block_ff_dim": 12288, "intermediate_size": 5}, 8192),  # LFM2-1.2B
        ({"block_ff_dim": 10752, "block_auto_adjust_ff_dim": False}, 10752),
        ({"block_ff_dim": 1000, "block_ffn_dim_multiplier": None}, 666),
    ],
)
def test_the_width_of_lfm2s_mlp(changes, width):
    assert read("LFM2-1.2B", **changes).intermediate_size == width


def test_the_older_spellings_of_lfm2():
    assert read("lfm2", layer_types=None, full_attn_idxs=[0, 2]).recurrent.layers == (False, True, False)
    assert (read("lfm2").tied_embeddings, read("lfm2", tie_embedding=False).tied_embeddings) == (True, False)


def test_an_lfm2_without_convolutions_has_no_state():
    assert not ModelSpec(read("lfm2", layer_types=None)).kv_layout(16, torch.bfloat16).state_blocks


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache is 9, but the kernels support at most 8"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache must be at least 2"),
        ("lfm2", {"layer_types": [CONV] * 3}, "all 3 layers are conv, but only models with at least one full_att"),
        ("lfm2", {"layer_types": [CONV, FULL, "sliding_attention"]}, "layer_types must be full_attention or conv"),
        ("lfm2", {"layer_types": [CONV, FULL]}, "layer_types must be .* 3 times"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": 1}, "full_attn_idxs must be a list"),
        ("lfm2", {"block_ff_dim": "96"}, "block_ff_dim must be a positive integer"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of must be a positive integer"),
        ("lfm2", {"block_ffn_dim_multiplier": float("inf")}, "block_ffn_dim_multiplier = inf"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu = False is not supported"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc = False is not supported"),
        ("lfm2", {"hidden_act": "gelu_new"}, "hidden_act = 'gelu_new' is not supported"),
        ("lfm2_moe", {"layer_types": None}, "layer_types must be"),
        ("lfm2_moe", {"num_dense_layers": -1}, "num_dense_layers must be 0 or"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim is 9, but the kernels support at most 8"),
        ("qwen3_5", {"linear_key_head_dim": 272}, "linear_key_head_dim is 272, but the kernels support at most 256"),
        ("qwen3_5", {"linear_num_value_heads": 3}, r"value_heads \(3\) must be a multiple of linear_num_key_heads"),
        ("qwen3_5", {"layer_types": [LINEAR] * 3}, "at least one full_attention layer"),
        ("qwen3_5", {"layer_types": None}, "all 3 layers are linear_attention"),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 0}, "full_attention_interval must be a positive"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid' is not supported"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate = False is not supported"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act = 'gelu_new' is not supported"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob = False is not supported"),
    ],
)
def test_a_bad_setting_is_named(name, changes, message):
    with pytest.raises(StartupError, match=message):
        read(name, **changes)


def test_the_output_gate_of_the_later_models_is_accepted():
    assert read("qwen3_5", output_gate_type="swish") == read("qwen3_5")
