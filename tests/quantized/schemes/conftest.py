import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from asyncllm.checkpoints.folder import find_folder
from tests.architectures import harness
from tests.architectures.cases import hybrid
from tests.families import CONFIGS, randomize, write_family
from tests.isolation import ROOT
from tests.quantized.schemes.cases import CASES
from tests.servers import not_installed
from tests.tiny_models import REAL_MODEL, write_tiny_llama

PYTHON = ROOT / ".venv-quantizers/bin/python"
_COUNTS = {"qwen3_moe": "num_experts", "laguna": "num_experts", "glm4_moe": "n_routed_experts"}
_COUNTS |= {"mixtral": "num_local_experts", "gpt_oss": "num_local_experts"}


def write_multimodal(folder):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {name: value for name, value in CONFIGS["gemma3"].items() if name != "model_type"}
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision))
    randomize(model).bfloat16().save_pretrained(write_tiny_llama(folder))
    return folder


def write_mixture(folder, model_type):
    """Mixtral's experts are saved stacked, and the others as their published checkpoints have them."""
    config = harness.TINY | {"model_type": model_type, "hidden_size": 256, "intermediate_size": 128, "head_dim": 32}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128, _COUNTS[model_type]: 4}
    config |= {"shared_expert_intermediate_size": 64} if model_type == "laguna" else {}
    model = harness.write_case(folder, harness.Case(config)).reference
    model.bfloat16().save_pretrained(folder, save_original_format=model_type != "mixtral")
    return folder


def write_hybrid(folder, name):
    """That case of `tests/architectures`, with widths that whole groups fill."""
    case = hybrid.CASES[name]
    config = case.config | {"hidden_size": 256, "intermediate_size": 256, "block_auto_adjust_ff_dim": False}
    config |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64, "head_dim": 64}
    config |= {name: 128 for name in ("moe_intermediate_size", "shared_expert_intermediate_size") if name in config}
    harness.write_case(folder, case._replace(config=config)).reference.bfloat16().save_pretrained(folder)
    return folder


def write_base(name, folder):
    if name == "real":
        return find_folder(REAL_MODEL)
    if name == "llama":  # a width of one block, and one that ends in half a block
        return write_tiny_llama(folder, hidden_size=256, intermediate_size=384, vocab_size=288)
    if name == "multimodal":
        return write_multimodal(folder)
    if name in hybrid.CASES:
        return write_hybrid(folder, name)
    if name in _COUNTS:
        return write_mixture(folder, name)
    return write_family(folder, name, torch.bfloat16)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On small matrices torch's other threads only spin, which is very slow if the machine is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def written(request, tmp_path_factory):
    """For each case, its `folder` and the `base` that it was made from. Don't change their files."""
    if not PYTHON.exists():
        not_installed("auto-round", "install-quantizers.sh")
    root = tmp_path_factory.mktemp("schemes")
    wanted = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    cases = {name: case for name, case in CASES.items() if name in wanted}
    bases = {base: write_base(base, root / base) for base in {case.base for case in cases.values()}}
    jobs = [(case.writer, str(bases[case.base]), str(root / name), case.options) for name, case in cases.items()]
    command = [PYTHON, "-m", "tests.quantized.schemes.writers", json.dumps(jobs)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1", "PYTHONPATH": str(ROOT)}
    environment["OMP_NUM_THREADS"] = "1"  # the matrices are small
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return {name: SimpleNamespace(folder=root / name, base=bases[case.base]) for name, case in cases.items()}
