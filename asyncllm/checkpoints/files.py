"""Reads a checkpoint's JSON files. One that can't be read is a `StartupError` that names it."""

import json
import os
from pathlib import Path, PosixPath
from typing import Any

from asyncllm.types.errors import StartupError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class UnconfirmedFolder(PosixPath):
    """A cached hub model whose list of files the hub could not be asked for.

    A file that is missing from such a folder may still exist in the repository.
    """


class OnlyGgufError(StartupError):
    def __init__(self, model: object) -> None:
        super().__init__(f"{model} is in GGUF, and has no safetensors: pass --load-format auto")


def local_path(name: str | Path) -> Path:
    """The path that a user's name means. It need not exist, but one that can't even be looked for is refused."""
    path = Path(os.path.expanduser(name))
    try:
        (path / "config.json").exists()
    except OSError as error:
        raise StartupError(f"can't read {str(name)!r:.200}: {error.strerror}") from error
    return path


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := parse_json(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error


def read_index(folder: Path) -> dict[str, str] | None:
    """Which shard holds each tensor. None if the weights are in one file, even if an index lies beside that."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return None
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map from tensor names to files")
    return shards
