"""Trained weights small enough to carry to a GPU machine that has no network: SmolLM2's first layers and tokens.

The slice writes nonsense, but it has a trained model's outliers, which random weights lack. To cut it ahead of time,
run `python -m tests.gpu.trained`.
"""

import json
import re
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from asyncllm.checkpoints.folder import find_folder
from tests.tiny_models import REAL_MODEL

FOLDER = Path(__file__).parents[2] / "build" / "trained-slice"
LAYERS, VOCAB_SIZE = 4, 8192


def trained_slice():
    if not (FOLDER / "model.safetensors").exists():
        source = find_folder(REAL_MODEL)
        FOLDER.mkdir(parents=True, exist_ok=True)
        config = json.loads((source / "config.json").read_text())
        (FOLDER / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": LAYERS, "vocab_size": VOCAB_SIZE})
        )
        shutil.copyfile(source / "tokenizer_config.json", FOLDER / "tokenizer_config.json")
        (FOLDER / "tokenizer.json").write_text(json.dumps(_first_tokens(source)))
        save_file(_first_weights(source), FOLDER / "model.safetensors", {"format": "pt"})
    return str(FOLDER)


def _first_tokens(source):
    """Tokens are numbered in the order of their merges, so the first ones make a tokenizer of their own."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < VOCAB_SIZE}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in model["vocab"]]
    return tokenizer


def _first_weights(source):
    weights = load_file(source / "model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][:VOCAB_SIZE]
    return {name: one for name, one in weights.items() if all(int(n) < LAYERS for n in re.findall(r"\d+", name))}


if __name__ == "__main__":
    print(trained_slice())
