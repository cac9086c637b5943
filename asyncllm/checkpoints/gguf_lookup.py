"""Finds the GGUF file that a name means: `x.gguf`, `folder`, `folder:TAG`, `org/repo:TAG`, `org/repo/x.gguf`."""

import os
from pathlib import Path

from asyncllm.checkpoints.files import INDEX_FILE, WEIGHTS_FILE, local_path
from asyncllm.checkpoints.folder import explained_hub_failures
from asyncllm.checkpoints.gguf.header import MAGIC
from asyncllm.checkpoints.gguf.names import SUFFIX, files_under, listed, models_among, no_such_model, with_tag
from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.types.errors import StartupError


def names_gguf(model: str, needed: tuple[str, ...] = (WEIGHTS_FILE, INDEX_FILE)) -> bool:
    """Whether the name shows this without the hub's help. A folder that has one of `needed` is not taken for GGUF."""
    path = local_path(model)
    if path.is_dir():
        return not any((path / name).exists() for name in needed) and bool(models_among(files_under(path)))
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:  # Ollama's files have no suffix
                return True
    return model.lower().endswith(SUFFIX) or (":" in path.name and not path.exists())


def find_gguf(model: str, revision: str | None, access: HubAccess, timeout: float = 60) -> Path:
    path = local_path(model)
    if path.is_file():
        return path
    place, _, tag = model.rpartition(":") if ":" in path.name and not path.exists() else (model, "", "")
    if (path := local_path(place)).is_dir():
        return _only_model(path, tag)
    is_file = place.lower().endswith(SUFFIX)
    if path.exists() or path.is_absolute() or place.startswith(".") or (is_file and path.parent.is_dir()):
        raise StartupError(f"{model!r} is not a GGUF file, or a folder with one: check the path")
    parts = place.split("/", 2) if is_file and not tag else [place]
    repository, file = "/".join(parts[:2]), "".join(parts[2:])
    with explained_hub_failures(repository, f"{model!r} is not a file"):
        from asyncllm.checkpoints.hub import fetch_gguf  # the hub's client is slow to import

        return fetch_gguf(repository, file, tag, revision, timeout, access)


def _only_model(folder: Path, tag: str) -> Path:
    """A user's folder may hold unrelated models, so none is chosen for them."""
    models = models_among(files_under(folder))
    if not (matching := with_tag(models, tag) if tag else models):
        raise no_such_model(folder, tag, models)
    if len(matching) > 1:
        raise StartupError(f"{folder} holds several models: name one of {listed(matching)}")
    return folder / matching[0]
