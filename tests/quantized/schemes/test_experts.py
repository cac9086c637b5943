"""Experts in each scheme, against `transformers` on the weights that their writer decodes."""

import shutil

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.select import select_ops
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, mean_error, random_prompt, run_together
from tests.quantized.schemes.cases import MIXTURES
from tests.quantized.schemes.support import decoded_by_writer, edited_copy
from tests.worker.test_startup import assert_refused

pytestmark = pytest.mark.timeout(600)  # the first test waits while all the checkpoints are written
EXPERTS = "model.layers.1.mlp.experts"


def with_decoded_weights(files, folder):
    """`transformers` itself stacks the experts, and undoes the checkpoint's spelling."""
    tensors = load_file(shutil.copytree(files.base, folder) / "model.safetensors")
    decoded = {
        name if name in tensors else f"{name}.weight": one for name, one in decoded_by_writer(files.folder).items()
    }
    assert decoded.keys() <= tensors.keys()
    save_file({name: one.float() for name, one in (tensors | decoded).items()}, folder / "model.safetensors")
    return load_transformers(folder)


@pytest.fixture
def load():
    """Gives a checkpoint's last layer of experts, and its digest."""
    ops = select_ops("auto", torch.device("cpu"), torch.float32)

    def load(folder):
        stored, digest = FolderModel(folder), xxhash.xxh3_128()
        model = Decoder(ModelSpec(stored.read_config()), Loader(stored.open_weights(), ops, 16, digest))
        return model.layers[-1].feed_forward, digest.hexdigest()

    yield load
    ops.close()


@pytest.mark.parametrize("case", MIXTURES)
def test_experts_stay_packed_and_agree_with_transformers(written, case, load, tmp_path):
    files, (experts, _) = written[case], load(written[case].folder)
    assert [str(one.format.encoding) for stack in (experts.up, experts.down) for one in stack.segments] == (
        MIXTURES[case].encodings.split("; ")
    )
    assert FolderModel(files.folder).read_quantization() == MIXTURES[case].name
    reference, args = with_decoded_weights(files, tmp_path / "floats"), {"device": "cpu", "dtype": "float32"}
    exact, native = (
        run_together(files.folder, [random_prompt(0, 40)], args | {"backend": backend}, max_tokens=3, **WHOLE_ROWS)[0]
        for backend in ("reference", "auto")
    )
    assert max_error(reference, exact) < 2e-4
    assert mean_error(reference, native) < 0.08  # it rounds activations to 8 bits, which changes a few choices


@pytest.mark.parametrize("case", ["experts-ct-nvfp4"])
def test_lagunas_case_has_the_published_names_and_only_its_experts_quantized(written, case):
    tensors = load_file(written[case].folder / "model.safetensors")
    assert {f"{EXPERTS}.e_score_correction_bias", f"{EXPERTS}.3.up_proj.weight_global_scale"} <= tensors.keys()
    assert tensors["model.layers.1.mlp.shared_expert.up_proj.weight_packed"].dtype == torch.uint8
    assert tensors["model.layers.1.self_attn.g_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("case", ["experts-ct-actorder"])
def test_each_expert_has_its_own_order_of_inputs_and_the_key_covers_it(written, case, load, tmp_path):
    def change(tensors):
        del tensors[f"{EXPERTS}.1.down_proj.weight_g_idx"]
        tensors[f"{EXPERTS}.2.up_proj.weight_g_idx"] = tensors[f"{EXPERTS}.2.up_proj.weight_g_idx"].flip(0)

    def key(shift):
        def roll(tensors):
            """All codes are the same, so that only the order itself can change the key."""
            tensors[f"{EXPERTS}.3.down_proj.weight_packed"].zero_()
            groups = tensors[f"{EXPERTS}.3.down_proj.weight_g_idx"]
            groups.copy_(groups.roll(shift))

        return load(edited_copy(written[case].folder, tmp_path / str(shift), roll))[1]

    before, _ = load(written[case].folder)
    after, _ = load(edited_copy(written[case].folder, tmp_path / "changed", change))
    (orders,), (gate, up) = (one.input_order for one in after.down.segments), after.up.segments
    assert orders[1].tolist() == list(range(after.down.inputs)) != orders[0].tolist()
    assert torch.equal(torch.cat([gate[3].decode(), up[3].decode()]), before.up.segments[0][3].decode())
    assert not torch.equal(gate.input_order[2], up.input_order[2])
    assert key(0) != key(1)


@pytest.mark.parametrize("case", ["experts-awq"])
def test_an_expert_whose_zero_points_are_all_in_the_middle_joins_the_others(written, case, load, tmp_path):
    name = f"{EXPERTS}.0.down_proj"

    def centre(tensors):
        tensors[f"{name}.qzeros"].view(torch.uint8).fill_(0x88)

    folder = edited_copy(written[case].folder, tmp_path, centre)
    (stack,), source = load(folder)[0].down.segments, FolderModel(folder).open_weights()
    assert source.quantized(name, stack.outputs, stack.inputs).encoding != stack.format.encoding
    assert torch.equal(stack[0].decode(), torch.cat(list(source.read(f"{name}.weight", (stack.outputs, stack.inputs)))))


@pytest.mark.parametrize("case", ["experts-gptq"])
def test_a_quantized_router_is_decoded(written, case, load, tmp_path):
    """Qwen's own GPTQ checkpoints have one. Here it is the first four rows of an expert."""
    router, expert = "model.layers.1.mlp.gate", f"{EXPERTS}.0.up_proj"

    def quantize(tensors):
        del tensors[f"{router}.weight"]
        for part, columns in {"qweight": 4, "scales": 4, "qzeros": 1, "g_idx": None}.items():
            tensors[f"{router}.{part}"] = tensors[f"{expert}.{part}"][..., :columns].clone()

    experts, _ = load(edited_copy(written[case].folder, tmp_path, quantize))
    assert torch.equal(experts.router.matrix.decode(), experts.up.segments[-1][0].decode()[-128:][:4])


def without(*starts):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if name.startswith(starts)]


def as_floats(tensors):
    without(f"{EXPERTS}.2.up_proj.")(tensors)
    tensors[f"{EXPERTS}.2.up_proj.weight"] = torch.ones(128, 256)


def with_half_scales(tensors):
    tensors[f"{EXPERTS}.2.up_proj.weight_scale"] = tensors[f"{EXPERTS}.2.up_proj.weight_scale"].half()


def with_a_bad_exponent(tensors):
    tensors[f"{EXPERTS}.gate_up_proj_scales"][3, 5, 1] = 255


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("experts-ct-actorder", without(f"{EXPERTS}.2."), rf"{EXPERTS}\.2 is missing"),
        ("experts-ct-actorder", without(f"{EXPERTS}.2.up_proj."), rf"{EXPERTS}\.2\.up_proj is missing"),
        ("experts-ct-actorder", as_floats, r"2\.up_proj \(floats\) is not stored as expert 0 is \(int4"),
        ("experts-ct-actorder", with_half_scales, r"2\.up_proj \(int4, scale float16.* must be quantized alike"),
        ("experts-mxfp4", without(f"{EXPERTS}.down_proj_scales"), r"down_proj\.scales is missing"),
        ("experts-mxfp4", with_a_bad_exponent, r"experts\.3\.up_proj has a scale that is not finite"),
    ],
)
def test_bad_experts(written, case, change, message, tmp_path):
    assert_refused(edited_copy(written[case].folder, tmp_path, change), message)


@pytest.mark.parametrize("case", ["experts-fp8-stacked"])
def test_blocks_that_straddle_the_gate_and_the_up_projection_are_refused(written, case, tmp_path):
    """Two blocks of 160 rows cover the 256 that they have together, and one of them would cover either alone."""
    folder = edited_copy(written[case].folder, tmp_path, settings=lambda one: one.update(weight_block_size=[160, 128]))
    assert_refused(folder, r"\(in \S+gate_up_proj_scale_inv\) has blocks that hold rows of both")


@pytest.mark.parametrize("case", ["experts-mxfp4"])
async def test_the_cost_model_knows_that_only_the_experts_are_quantized(written, case):
    async with AsyncLLM(str(written[case].folder), device="cpu", quantization="mxfp4", max_model_len=64) as llm:
        assert llm._core._cost_model._model.expert_weight_size == pytest.approx(4.25 / 16, rel=0.05)
