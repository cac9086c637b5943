import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm import AsyncLLM, StartupError
from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.reference.backend import ReferenceOps
from asyncllm.worker.quantization import apply_flag
from tests.families import write_family
from tests.oracle import WHOLE_ROWS, load_transformers, max_error, random_prompt, run_together
from tests.tiny_models import write_tiny_llama


def rounding_loader(folder, name):
    spec, ops = ModelSpec(ModelConfig.read(folder)), ReferenceOps(torch.float32)
    return spec, Loader(apply_flag(name, Checkpoint(folder), spec, ops)[0], ops, 16)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return tensors


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_each_weight_goes_to_its_nearest_code(tmp_path, name):
    module, folder = "model.layers.0.mlp.down_proj", write_tiny_llama(tmp_path, intermediate_size=296)

    def spread(tensors):
        tensors[f"{module}.weight"] *= torch.logspace(-9, 9, 64)[:, None]
        tensors[f"{module}.weight"][3] = 0

    weights = rewrite(folder, spread)[f"{module}.weight"].float()
    (matrix,) = rounding_loader(folder, name)[1].matrix(MatrixSpec((module,), (64,), 296)).segments
    if name == "int8":
        bound = torch.cat([run.abs().amax(1, keepdim=True).expand_as(run) for run in weights.split(32, 1)], 1) / 253
    else:
        bound = weights.abs() / 16 + weights.abs().amax(1, keepdim=True) / 448 / 1024
    errors = (matrix.decode() - weights).abs()
    assert (errors <= bound).all()
    assert (errors > bound / 2).any()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("name", "backend"), [("int8", "reference"), ("fp8", "auto")])
def test_the_engine_runs_the_rounded_weights(tmp_path, family, name, backend):
    folder = write_family(tmp_path, family)
    args = {"device": "cpu", "quantization": name, "backend": backend}
    (output,) = run_together(folder, [random_prompt(0, 20)], args, max_tokens=2, **WHOLE_ROWS)
    assert 0.01 < max_error(load_transformers(folder), output) < {"int8": 0.3, "fp8": 1.5}[name]


@pytest.mark.parametrize(("name", "table_format"), [("int8", "packed"), ("fp8", "plain")])
def test_a_tied_head_that_is_stored_twice_is_loaded_once(tmp_path, name, table_format):
    folder = write_tiny_llama(tmp_path, tie_word_embeddings=True)
    rewrite(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}))
    model = Decoder(*rounding_loader(folder, name))
    assert model.head is model.embedding
    assert model.head.segments[0].format.name == table_format


@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, name, value):
    rewrite(write_tiny_llama(tmp_path), lambda all: all["model.layers.1.mlp.down_proj.weight"][5, 5].fill_(value))
    with pytest.raises(StartupError, match="down_proj has a scale that is not finite"):
        AsyncLLM(tmp_path, device="cpu", backend="reference", quantization=name)
