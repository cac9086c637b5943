"""Seeded adapters for a case's model, in each of PEFT's layouts, and what PEFT computes with them."""

import copy
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.adapters import run_mixed
from tests.architectures.harness import MAX_ERROR, engine_args
from tests.oracle import WHOLE_ROWS, max_error

WEIGHTS = "adapter_model.safetensors"
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = ["mlp.gate.weight", "mlp.router.weight", "feed_forward.gate.weight"]


class Trained(NamedTuple):
    folder: str
    reference: torch.nn.Module


def linear_modules(model):
    """Their whole names, so that PEFT takes none for a part of the experts."""
    return [name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"]


def write_adapter(folder, written, seed=0, **options):
    """`options` go to PEFT. By default it targets every linear module, the routers and the stacked experts.

    The reference is the model that saved the adapter, since PEFT can't load all that it saves: it may double a rank, or
    drop the pairs of Laguna's shared expert.
    """
    from peft import LoraConfig, get_peft_model

    base, generator = copy.deepcopy(written.reference), torch.Generator().manual_seed(seed)
    names = [name for name, _ in base.named_parameters()]
    parameters = [end for end in STACKED + ROUTERS if any(name.endswith(f".{end}") for name in names)]
    options = {"target_modules": linear_modules(base), "target_parameters": parameters, "lora_alpha": 12} | options
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(base, LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.08)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return Trained(str(folder), adapted.eval())


def write_by_expert(folder, written, ranks, **options):
    """As PEFT saves it where each expert is a module. `ranks` maps modules, as the checkpoint names them, to theirs."""
    from peft import LoraConfig

    LoraConfig(target_modules=sorted({name.rpartition(".")[2] for name in ranks}), **options).save_pretrained(folder)
    stored, generator, tensors = load_file(written.folder / "model.safetensors"), torch.Generator().manual_seed(0), {}
    for module, rank in ranks.items():
        outputs, inputs = stored[f"{module}.weight"].shape
        for half, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = torch.randn(shape, generator=generator) * 0.1
    save_file(tensors, Path(folder, WEIGHTS))
    return str(folder)


def edit_adapter(folder, tensors=lambda tensors: tensors, **options):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | options))
    changed = tensors(load_file(Path(folder, WEIGHTS)))
    save_file({key: tensor.contiguous().clone() for key, tensor in changed.items()}, Path(folder, WEIGHTS))
    return folder


def load_peft(written, folder):
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"):
        return Trained(folder, PeftModel.from_pretrained(copy.deepcopy(written.reference), folder).eval())


def run_adapters(written, folders, **others):
    """One batch, with the start of the case's prompt for each adapter. A folder of None stands for the base model."""
    args = engine_args(written, dtype="float32", **others)
    return run_mixed(written.folder, [written.prompt[:40]] * len(folders), folders, args, **WHOLE_ROWS, max_tokens=3)


def assert_agrees_with_peft(written, adapters, **others):
    *outputs, plain = run_adapters(written, [*(adapter.folder for adapter in adapters), None], **others)
    assert max_error(written.reference, plain) < MAX_ERROR
    for adapter, output in zip(adapters, outputs, strict=True):
        assert max_error(adapter.reference, output) < MAX_ERROR < max_error(written.reference, output) / 20
