"""Each format against the package that wrote it: the same weights, and `transformers`' logprobs on those weights."""

import json
import pydoc_data.topics

import pytest
import torch
from safetensors.torch import load_file

from asyncllm.checkpoints import source
from asyncllm.checkpoints.schemes.config import find_scheme
from asyncllm.text.tokenizer import Tokenizer
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, mean_error, random_prompt, run_together
from tests.quantized.schemes.cases import CASES, REAL, TINY
from tests.quantized.schemes.support import decoded_by_writer, edited_copy, load_matrices

pytestmark = pytest.mark.timeout(600)  # the first test waits while all the checkpoints are written
FLOAT32 = {"device": "cpu", "dtype": "float32"}
DOWN = "model.layers.0.mlp.down_proj"


def with_decoded_weights(files):
    model = load_transformers(files.base)
    for module, weight in decoded_by_writer(files.folder).items():
        parameter = model.get_parameter(f"{module}.weight")
        parameter.data = weight.T if model.config.model_type == "gpt2" else weight
    return model


def assert_same_weights(folder, expected):
    """Gives the encodings. Dividing by NVFP4's global scale differs by a rounding from multiplying by its inverse."""
    expected = {name.replace("model.language_model", "language_model.model"): one for name, one in expected.items()}
    encodings = set()
    for module, matrix in load_matrices(folder, {name: weight.shape for name, weight in expected.items()}):
        encodings.add(str(encoding := matrix.format.encoding))
        torch.testing.assert_close(matrix.decode(), expected[module], atol=0, rtol=3e-7 if encoding.block_scale else 0)
    return encodings


@pytest.mark.parametrize("case", TINY)
def test_the_weights_are_the_writers_own_and_stay_packed(written, case, monkeypatch):
    monkeypatch.setattr(source, "SLAB_ELEMENTS", 27_000)  # slabs that end inside blocks of rows and words of outputs
    folder = written[case].folder
    assert assert_same_weights(folder, decoded_by_writer(folder)) == set(CASES[case].encodings.split("; "))
    assert sorted(find_scheme(folder).name.split()) == sorted(CASES[case].name.split())


@pytest.mark.parametrize("case", TINY)
def test_logprobs_agree_with_transformers(written, case):
    files, prompts = written[case], [random_prompt(0, 20)]
    reference = with_decoded_weights(files)
    exact, native = (
        run_together(files.folder, prompts, FLOAT32 | {"backend": backend}, max_tokens=3, **WHOLE_ROWS)[0]
        for backend in ("reference", "auto")
    )
    assert max_error(reference, exact) < 2e-4
    assert max_error(reference, native) < 0.6  # it rounds activations to 8 bits
    assert mean_error(reference, native) < 0.08


@pytest.mark.parametrize("case", REAL)
def test_the_real_model(written, case):
    files = written[case]
    first_layer = {name: weight for name, weight in decoded_by_writer(files.folder).items() if ".0." in name}
    assert assert_same_weights(files.folder, first_layer) == {CASES[case].encodings}
    prompt = Tokenizer.load(files.folder, None).encode(pydoc_data.topics.topics["assignment"])[:120]
    (output,) = run_together(files.folder, [prompt], {"device": "cpu"}, max_tokens=2, prompt_logprobs=0)
    assert mean_error(with_decoded_weights(files), output) < (0.01 if "fp8" in case else 0.1)


@pytest.mark.parametrize("case", ["gptq-desc-act", "awq", "modelopt-mixed"])
def test_older_checkpoints_with_their_settings_in_a_file_of_its_own(written, case, tmp_path):
    folder = edited_copy(written[case].folder, tmp_path, settings=dict.clear)
    if case == "gptq-desc-act":  # as AutoGPTQ wrote it
        (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": true, "sym": false}')
    if case == "awq":  # as AutoAWQ did
        (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 128, "version": "GEMM"}))
    assert assert_same_weights(folder, decoded_by_writer(folder)) == set(CASES[case].encodings.split("; "))


@pytest.mark.parametrize("case", ["gptq-zeros"])
@pytest.mark.parametrize("sym", [True, None])
def test_gptqs_zero_points_count_even_if_the_config_does_not_tell_of_them(written, case, sym, tmp_path):
    folder = edited_copy(written[case].folder, tmp_path, settings=lambda one: one.update(sym=sym))
    assert assert_same_weights(folder, decoded_by_writer(folder)) == {CASES[case].encodings}


@pytest.mark.parametrize("case", ["modelopt-fp8"])
def test_modelopts_records_of_the_largest_activations_are_ignored(written, case, tmp_path):
    records = {f"{DOWN}.{side}_quantizer._amax": torch.ones(()) for side in ("input", "output")}
    folder = edited_copy(written[case].folder, tmp_path, lambda tensors: tensors.update(records))
    assert_same_weights(folder, decoded_by_writer(folder))


@pytest.mark.parametrize("case", ["auto-round-v2"])
@pytest.mark.parametrize("spelling", ["checkpoint_format", "format", "own file", "v1"])
def test_gptqmodels_two_formats(written, case, spelling, tmp_path):
    """It saves v1 by subtracting from whole words of v2, so a zero point of 0 borrows from the next."""

    def with_a_zero(tensors):
        tensors[f"{DOWN}.qzeros"][0, 0] &= ~0xF0

    v2 = edited_copy(written[case].folder, tmp_path / "v2", with_a_zero)
    ((_, expected),) = [(name, matrix.decode()) for name, matrix in load_matrices(v2, {DOWN: (256, 384)})]

    def respell(settings):
        settings.clear()
        settings |= {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
        settings |= {spelling: "gptq_v2"} if "format" in spelling else {}

    def subtract(tensors):
        tensors[f"{DOWN}.qzeros"] -= 0x11111111 * (spelling == "v1")

    folder = edited_copy(v2, tmp_path / "gptq", subtract, respell)
    if spelling == "own file":
        (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert_same_weights(folder, {DOWN: expected})


@pytest.mark.parametrize("case", ["ct-w4a16", "ct-w8a8", "ct-fp8"])
def test_zero_points_that_older_symmetric_files_hold_take_no_memory(written, case, tmp_path):
    def add(tensors):
        dtype = torch.float8_e4m3fn if "fp8" in case else torch.int8
        tensors[f"{DOWN}.weight_zero_point"] = torch.zeros(tensors[f"{DOWN}.weight_scale"].shape, dtype=dtype)

    folder = edited_copy(written[case].folder, tmp_path, add)
    assert assert_same_weights(folder, decoded_by_writer(folder)) == {CASES[case].encodings}


@pytest.mark.parametrize("case", ["ct-fp8-rows"])
def test_fbgemm_has_the_tensors_of_fp8_by_row(written, case, tmp_path):
    def respell(settings):
        settings.clear()
        settings |= {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}

    assert_same_weights(edited_copy(written[case].folder, tmp_path, settings=respell), decoded_by_writer(tmp_path))


@pytest.mark.parametrize("case", ["ct-mixed", "gptq-dynamic"])
def test_the_mixed_cases_have_a_quantized_head_and_a_module_of_floats(written, case):
    assert "lm_head" in (decoded := decoded_by_writer(written[case].folder))
    floats = [name for name in load_file(written[case].folder / "model.safetensors") if name.endswith("proj.weight")]
    assert {name.removesuffix(".weight") for name in floats} - set(decoded)
