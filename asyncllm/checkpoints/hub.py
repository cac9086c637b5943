"""Fetches a model into the hub's local cache.

Another library may have left only some of the model's files there, and the cache can't tell whether the others exist.
So the hub is asked once for the commit's list of files, and the list is kept. Later starts then need no network.
"""

import contextlib
import json
import logging
import re
from collections.abc import Callable
from glob import escape
from pathlib import Path

from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache

from asyncllm.checkpoints.files import WEIGHTS_FILE, UnconfirmedFolder, read_index
from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

# A start that could do with the cache alone waits at most this long for the hub's list of files.
OPTIONAL_LISTING_SECONDS = 3.0

_ESSENTIAL_FILES = ["config.json", "tokenizer.json"]
# Every file that we may read, apart from the weights.
_SIDE_FILES = re.compile(
    r"(config|generation_config|adapter_config|model\.safetensors\.index)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(hf_quant_config|quantize_config|quant_config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|config_sentence_transformers|sentence_bert_config|[^/]*Pooling[^/]*/config)\.json"
)


def fetch_model(
    model: str, revision: str | None, weights: bool, timeout: float, check: Callable[[Path], object], access: HubAccess
) -> Path:
    """The files that a cached copy lacks are fetched at that copy's commit, so that versions are never mixed."""
    cached = (try_to_load_from_cache(model, name, access.cache_dir, revision) for name in _ESSENTIAL_FILES)
    folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
    # This download names the revision and not a commit, so that the cache records which commit the revision means.
    folder = folder or _download(model, revision, _ESSENTIAL_FILES, access)
    if (files := _repository_files(model, folder, weights, timeout, access)) is None:
        return UnconfirmedFolder(folder)
    _download_missing(model, folder, list(filter(_SIDE_FILES.fullmatch, files)), access)
    if weights:
        if not {"config.json", "adapter_config.json"} & set(files):
            raise StartupError(f"{model} has no config.json: name a repository in transformers' format, not GGUF")
        shards = [WEIGHTS_FILE] if WEIGHTS_FILE in files else _weight_files(folder)
        if not all((folder / name).exists() for name in shards):
            check(folder)
            _download(model, folder.name, shards, access)
    return folder


def _repository_files(model: str, folder: Path, weights: bool, timeout: float, access: HubAccess) -> list[str] | None:
    """The names of all files of a cached commit. None if the hub can't be reached and the cache can do without it."""
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(_listing_file(folder).read_bytes()))
    # Without these a model would run past its end of text, or lose its chat template, and nothing would show why.
    needed = ["tokenizer_config.json"] if (folder / "tokenizer.json").exists() else []
    needed += ["generation_config.json", *_weight_files(folder)] if weights else []
    # The cache also remembers which files the repository lacks, so None means that the hub was never asked.
    unknown = [name for name in needed if try_to_load_from_cache(model, name, access.cache_dir, folder.name) is None]
    can_start = not unknown and all((folder / name).exists() for name in _ESSENTIAL_FILES)
    try:
        return _fetch_listing(model, folder, min(timeout, OPTIONAL_LISTING_SECONDS) if can_start else timeout, access)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if unknown:
            raise StartupError(
                f"the cached {model} has no {unknown[0]}, and the hub can't be asked for it ({type(error).__name__}): "
                f"start once with the hub in reach, or name the folder {folder} to use it as it is"
            ) from error
        return None


def _fetch_listing(model: str, folder: Path, timeout: float, access: HubAccess) -> list[str]:
    info = model_info(model, revision=folder.name, timeout=timeout, token=access.token)
    files = [one.rfilename for one in info.siblings or ()]
    with contextlib.suppress(OSError):  # a cache may be read-only
        _listing_file(folder).parent.mkdir(exist_ok=True)
        _listing_file(folder).write_text(json.dumps(files))
    return files


def _listing_file(folder: Path) -> Path:
    """The list is kept beside the repository's snapshots, so that it is copied and deleted with them."""
    return folder.parent.parent / ".asyncllm" / f"{folder.name}.json"


def _download_missing(model: str, folder: Path, files: list[str], access: HubAccess) -> None:
    if missing := [name for name in files if not (folder / name).exists()]:
        _download(model, folder.name, missing, access)


def _download(model: str, revision: str | None, files: list[str], access: HubAccess) -> Path:
    logger.info("Downloading %s of %s", ", ".join(files) if len(files) < 4 else f"{len(files)} files", model)
    patterns, cache, token = list(map(escape, files)), access.cache_dir, access.token
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, cache_dir=cache, token=token))


def _weight_files(folder: Path) -> list[str]:
    return sorted(set((read_index(folder) or {"": WEIGHTS_FILE}).values()))
