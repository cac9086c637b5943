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
from asyncllm.types.errors import StartupError
from tests.tiny_models import REAL_MODEL

FOLDER = Path(__file__).parents[2] / "build" / "trained-slice"
LAYERS, VOCAB_SIZE = 4, 8192


class MissingSliceError(Exception):
    def __init__(self, cause):
        super().__init__(
            f"The trained weights are not in {FOLDER}, and {cause}. Run `python -m tests.gpu.trained` on a machine "
            "with a network, and copy its build/trained-slice to there"
        )


def find():
    if not FOLDER.exists():
        raise MissingSliceError("a test does not fetch them")
    return str(FOLDER)


def cut():
    """Unless it is there. The folder gets its name last, so that a slice that was cut short is never used."""
    if FOLDER.exists():
        return
    try:
        source = find_folder(REAL_MODEL)
    except StartupError as error:
        raise MissingSliceError(f"can't be fetched ({error})") from error
    (folder := FOLDER.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS, "vocab_size": VOCAB_SIZE}))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    (folder / "tokenizer.json").write_text(json.dumps(_first_tokens(source)))
    save_file(_first_weights(source), folder / "model.safetensors", {"format": "pt"})
    folder.rename(FOLDER)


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
    cut()
    print(FOLDER)
