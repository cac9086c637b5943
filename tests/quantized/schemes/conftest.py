import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from asyncllm.checkpoints.folder import find_folder
from tests.families import CONFIGS, randomize, write_family
from tests.isolation import ROOT
from tests.quantized.schemes.cases import CASES
from tests.servers import not_installed
from tests.tiny_models import REAL_MODEL, write_tiny_llama

PYTHON = ROOT / ".venv-quantizers/bin/python"


def write_multimodal(folder):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {name: value for name, value in CONFIGS["gemma3"].items() if name != "model_type"}
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision))
    randomize(model).bfloat16().save_pretrained(write_tiny_llama(folder))
    return folder


def write_base(name, folder):
    if name == "real":
        return find_folder(REAL_MODEL)
    if name == "llama":  # a width of one block, and one that ends in half a block
        return write_tiny_llama(folder, hidden_size=256, intermediate_size=384, vocab_size=288)
    if name == "multimodal":
        return write_multimodal(folder)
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
