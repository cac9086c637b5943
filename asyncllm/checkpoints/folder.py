"""Finds a model's files: in a folder, in the hub's local cache, or on the hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncllm.checkpoints.files import local_path
from asyncllm.checkpoints.hub_access import DEFAULT_ACCESS, HubAccess
from asyncllm.types.errors import StartupError


def locate(name: str | Path, expected_file: str, from_hub: Callable[[], Path]) -> Path:
    """`name` if it is a folder, or else what `from_hub` finds. `expected_file` serves only in the error message."""
    folder = local_path(name)
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or str(name).startswith("."):
        raise StartupError(f"{str(name)!r} is not a folder: name the one that holds {expected_file}")
    with explained_hub_failures(str(name), f"{str(name)!r} is not a folder"):
        return from_hub()


@contextmanager
def explained_hub_failures(repository: str, preface: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        from asyncllm.checkpoints.hub_errors import explain

        raise StartupError(f"{preface}, and the hub did not serve it: {explain(repository, error)}") from error


def find_folder(
    model: str | Path,
    revision: str | None = None,
    *,
    weights: bool = True,
    timeout: float = 60,
    check: Callable[[Path], object] = lambda folder: None,
    access: HubAccess = DEFAULT_ACCESS,
) -> Path:
    """`timeout` is the most seconds to wait for the hub's list of files. Weights are fetched only if `weights`.

    Before any are, `check` gets the folder with the other files, and can raise to save the download.
    """

    def from_hub() -> Path:
        from asyncllm.checkpoints.hub import fetch_model  # the hub's client is slow to import

        return fetch_model(str(model), revision, weights, timeout, check, access)

    return locate(model, "config.json", from_hub)
