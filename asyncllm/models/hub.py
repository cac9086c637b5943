"""Fetches a model into the hub's local cache, where other libraries may have left a part of it."""

import contextlib
import json
import logging
import re
from glob import escape
from pathlib import Path

from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache

from asyncllm.models.files import WEIGHTS_FILE, read_index

logger = logging.getLogger(__name__)

# How long a start waits for the hub when the cache could serve without it.
LISTING_SECONDS = 3.0

_SIDE_FILES = re.compile(
    r"(config|generation_config|adapter_config|model\.safetensors\.index)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|config_sentence_transformers|sentence_bert_config|[^/]*Pooling[^/]*/config)\.json"
)


def fetch_model(model: str, revision: str | None, weights: bool) -> Path:
    """A cached copy is completed at its own commit. Once it is known to be whole, a start needs no network."""
    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(cached, str) and _can_start(folder := Path(cached).parent, weights):
        if (files := _cached_listing(model, folder)) is None:
            return folder
    else:
        # By the revision's name, so that the cache learns which commit it stands for.
        folder = _download(model, revision, ["config.json", "tokenizer.json"])
        files = _fetch_listing(model, folder, timeout=None)
    _complete(model, folder, list(filter(_SIDE_FILES.fullmatch, files)))
    if weights:
        _complete(model, folder, [WEIGHTS_FILE] if WEIGHTS_FILE in files else _weight_files(folder))
    return folder


def _cached_listing(model: str, folder: Path) -> list[str] | None:
    """The files of a cached commit, which the hub is asked for only once. None if it can't be."""
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(_listing_file(folder).read_bytes()))
    try:
        return _fetch_listing(model, folder, LISTING_SECONDS)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if try_to_load_from_cache(model, "generation_config.json", revision=folder.name) is None:
            cause = type(error).__name__
            logger.warning("The cached %s has no generation_config.json, and the hub can't be asked (%s)", model, cause)
        return None


def _fetch_listing(model: str, folder: Path, timeout: float | None) -> list[str]:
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


def _can_start(folder: Path, weights: bool) -> bool:
    needed = ["tokenizer.json", "tokenizer_config.json", *(_weight_files(folder) if weights else [])]
    return all((folder / name).exists() for name in needed)
