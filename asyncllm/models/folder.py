"""Finds a model's files: in a folder, in the hub's local cache, or on the hub."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from asyncllm.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise StartupError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.exists() else {}


def read_index(folder: Path) -> dict[str, str] | None:
    """Which shard holds each tensor; None for a checkpoint in one file."""
    if not (folder / INDEX_FILE).exists():
        return None
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map from tensor names to files")
    return shards


def locate(name: str | Path, landmark: str, from_hub: Callable[[], Path]) -> Path:
    """`name` as a folder, or else what `from_hub` finds. `landmark` is a file that the right folder holds."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or str(name).startswith("."):
        raise StartupError(f"{str(name)!r} is not a folder: name the one that holds {landmark}")
    try:
        return from_hub()
    except StartupError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(f"{str(name)!r} is not a folder, and the hub did not serve it: {reason}") from error


def find_folder(model: str | Path, revision: str | None = None, *, weights: bool = True) -> Path:
    return locate(model, "config.json", partial(_from_hub, str(model), revision, weights))


def _from_hub(model: str, revision: str | None, weights: bool) -> Path:
    """A complete cached copy is used as it is, so that a restart needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(cached, str) and _is_complete(Path(cached).parent, weights):
        return Path(cached).parent
    # The small files come first and the weights last, so a copy with its weights is a whole one.
    small_files = ["*.json", "*.jinja"]
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=small_files, ignore_patterns="*/*"))
    if weights:
        snapshot_download(model, revision=revision, allow_patterns=_weight_files(folder))
    return folder


def _weight_files(folder: Path) -> list[str]:
    return sorted(set((read_index(folder) or {"": WEIGHTS_FILE}).values()))


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = ["tokenizer.json", "tokenizer_config.json", *(_weight_files(folder) if weights else [])]
    return all((folder / name).exists() for name in needed)
