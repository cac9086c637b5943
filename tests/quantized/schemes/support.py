import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.stored import FolderModel
from asyncllm.ops.select import select_ops


def decoded_by_writer(folder):
    return load_file(folder / "decoded.tensors")


def load_matrices(folder, shapes):
    """Yields each module's name and matrix, as the default back end keeps it."""
    ops = select_ops("auto", torch.device("cpu"), torch.float32)
    try:
        loader = Loader(FolderModel(folder).open_weights(), ops, 16)
        for module, (outputs, inputs) in shapes.items():
            yield module, loader.matrix(MatrixSpec((module,), (outputs,), inputs)).segments[0]
    finally:
        ops.close()


def edited_copy(folder, to, tensors=lambda tensors: None, settings=lambda settings: None):
    """The two functions change the tensors and `quantization_config` in place."""
    shutil.copytree(folder, to, dirs_exist_ok=True)
    config, stored = json.loads((to / "config.json").read_text()), load_file(folder / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    tensors(stored)
    settings(config["quantization_config"])
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, to / "model.safetensors")
    (to / "config.json").write_text(json.dumps(config))
    return to
