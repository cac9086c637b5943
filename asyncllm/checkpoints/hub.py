"""Fetches a model into the hub's local cache, where other libraries may have left a part of it."""

import contextlib
import json
import re
from glob import escape
from pathlib import Path

from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache

from asyncllm.checkpoints.files import WEIGHTS_FILE, UnconfirmedFolder, read_index
from asyncllm.types.errors import StartupError

# How long a start waits for the hub when the cache could serve without it, and when it could not.
LISTING_SECONDS, PATIENT_SECONDS = 3.0, 60.0

_LANDMARKS = ["config.json", "tokenizer.json"]
_SIDE_FILES = re.compile(
    r"(config|generation_config|adapter_config|model\.safetensors\.index)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|config_sentence_transformers|sentence_bert_config|[^/]*Pooling[^/]*/config)\.json"
)


def fetch_model(model: str, revision: str | None, weights: bool) -> Path:
    """A cached copy is completed at its own commit. Once it is known to be whole, a start needs no network."""
    cached = (try_to_load_from_cache(model, name, revision=revision) for name in _LANDMARKS)
    folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
    # By the revision's name, so that the cache learns which commit it stands for.
    folder = folder or _download(model, revision, _LANDMARKS)
    if (files := _listing(model, folder, weights)) is None:
        return UnconfirmedFolder(folder)
    _complete(model, folder, list(filter(_SIDE_FILES.fullmatch, files)))
    if weights:
        _complete(model, folder, [WEIGHTS_FILE] if WEIGHTS_FILE in files else _weight_files(folder))
    return folder


def _listing(model: str, folder: Path, weights: bool) -> list[str] | None:
    """The files of a cached commit, which the hub is asked for only once. None if it can't be, and need not be."""
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(_listing_file(folder).read_bytes()))
    # Without these a model would run past its end of text, or lose its chat template, and nothing would show why.
    needed = ["tokenizer_config.json"] if (folder / "tokenizer.json").exists() else []
    needed += ["generation_config.json", *_weight_files(folder)] if weights else []
    # The cache also remembers the files that the hub has said it lacks.
    unknown = [name for name in needed if try_to_load_from_cache(model, name, revision=folder.name) is None]
    can_start = not unknown and all((folder / name).exists() for name in _LANDMARKS)
    try:
        return _fetch_listing(model, folder, LISTING_SECONDS if can_start else PATIENT_SECONDS)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if unknown:
            raise StartupError(
                f"the cached {model} has no {unknown[0]}, and the hub can't be asked for it ({type(error).__name__}): "
                f"start once with the hub in reach, or name the folder {folder} to use it as it is"
            ) from error
        return None


def _fetch_listing(model: str, folder: Path, timeout: float) -> list[str]:
    files = [one.rfilename for one in model_info(model, revision=folder.name, timeout=timeout).siblings or ()]
    with contextlib.suppress(OSError):  # a cache may be read-only
        _listing_file(folder).parent.mkdir(exist_ok=True)
        _listing_file(folder).write_text(json.dumps(files))
    return files


def _listing_file(folder: Path) -> Path:
    """Beside the repository's snapshots, so that it is copied and deleted with them."""
    return folder.parent.parent / ".asyncllm" / f"{folder.name}.json"


def _complete(model: str, folder: Path, files: list[str]) -> None:
    if missing := [name for name in files if not (folder / name).exists()]:
        _download(model, folder.name, missing)


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    return Path(snapshot_download(model, revision=revision, allow_patterns=list(map(escape, files))))


def _weight_files(folder: Path) -> list[str]:
    return sorted(set((read_index(folder) or {"": WEIGHTS_FILE}).values()))
