"""Finds a model's files: in a folder, in the hub's local cache, or on the hub."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from asyncllm.types.errors import StartupError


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
    from asyncllm.checkpoints.hub import fetch_model  # the hub's client is slow to import

    return fetch_model(model, revision, weights)
