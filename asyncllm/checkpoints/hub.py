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

from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache

from asyncllm.checkpoints.files import INDEX_FILE, WEIGHTS_FILE, OnlyGgufError, UnconfirmedFolder, read_index
from asyncllm.checkpoints.gguf import names
from asyncllm.checkpoints.hub_access import HubAccess
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)

# A start that could do with the cache alone waits at most this long for the hub's list of files.
OPTIONAL_LISTING_SECONDS = 3.0

_ESSENTIAL_FILES = ["config.json", "tokenizer.json"]
# Every file that we may read, apart from the weights.
_SIDE_FILES = re.compile(
    r"(config|generation_config|adapter_config|model\.safetensors\.index)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(hf_quant_config|quantize_config|quant_config)\.json"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|config_sentence_transformers|sentence_[\w-]+_config|[^/]*Pooling[^/]*/config)\.json"
)


def fetch_model(
    model: str, revision: str | None, weights: bool, timeout: float, check: Callable[[Path], object], access: HubAccess
) -> Path:
    """The files that a cached copy lacks are fetched at that copy's commit, so that versions are never mixed."""
    cached = (try_to_load_from_cache(model, name, access.cache_dir, revision) for name in _ESSENTIAL_FILES)
    folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
    folder = folder or _snapshot_with_gguf(model, revision, access)
    # This download names the revision and not a commit, so that the cache records which commit the revision means.
    folder = folder or _download(model, revision, _ESSENTIAL_FILES, access)
    if (files := _repository_files(model, folder, weights, timeout, access)) is None:
        return UnconfirmedFolder(folder)
    if names.models_among(files) and not ({WEIGHTS_FILE, INDEX_FILE} if weights else {"tokenizer.json"}) & set(files):
        raise OnlyGgufError(model)
    _download_missing(model, folder, list(filter(_SIDE_FILES.fullmatch, files)), access)
    if weights:
        if not {"config.json", "adapter_config.json"} & set(files):
            raise StartupError(f"{model} has no config.json: name a repository in transformers' format, or in GGUF")
        shards = [WEIGHTS_FILE] if WEIGHTS_FILE in files else _weight_files(folder)
        if not all((folder / name).exists() for name in shards):
            check(folder)
            _download(model, folder.name, shards, access)
    return folder


def fetch_gguf(repository: str, file: str, tag: str, revision: str | None, timeout: float, access: HubAccess) -> Path:
    """Fetches one model's file, or its splits: `file`, or else the one with `tag`, or else the usual choice."""
    folder = _snapshot_with_gguf(repository, revision, access) or _download(repository, revision, [], access)
    cached = names.files_under(folder)
    if (files := _kept_listing(folder)) is None:
        try:
            files = _fetch_listing(repository, folder, OPTIONAL_LISTING_SECONDS if cached else timeout, access)
        except Exception:  # the hub's client raises its HTTP library's errors as well as its own
            if not _choose_gguf(files := cached, file, tag):
                raise
    if not (chosen := _choose_gguf(files, file, tag)):
        raise names.no_such_model(repository, file or tag, names.models_among(files))
    splits = names.split_names(chosen)
    if missing := [name for name in splits if name not in files]:
        raise StartupError(f"split {missing[0]} is missing from {repository}")
    logger.info("Using %s of %s", chosen, repository)
    _download_missing(repository, folder, splits, access)
    return folder / chosen


def _choose_gguf(files: list[str], file: str, tag: str) -> str | None:
    if file:
        return file if file in files else None
    models = names.models_among(files)
    tagged = [name for one in ([tag] if tag else names.DEFAULT_TAGS) for name in names.with_tag(models, one)]
    return next(iter(tagged if tag else tagged + models), None)


def _snapshot_with_gguf(repository: str, revision: str | None, access: HubAccess) -> Path | None:
    """The hub's client finds a cached commit only through a file's name, so each cached GGUF file is tried."""
    snapshots = Path(access.cache_dir or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}/snapshots")
    for folder in snapshots.glob("*"):
        for name in names.files_under(folder)[:1]:
            if try_to_load_from_cache(repository, name, access.cache_dir, revision) == str(folder / name):
                return folder
    return None


def _repository_files(model: str, folder: Path, weights: bool, timeout: float, access: HubAccess) -> list[str] | None:
    """The names of all files of a cached commit. None if the hub can't be reached and the cache can do without it."""
    if (files := _kept_listing(folder)) is not None:
        return files
    # Without these a model would run past its end of text, or lose its chat template, and nothing would show why.
    needed = ["tokenizer_config.json"] if (folder / "tokenizer.json").exists() else []
    needed += ["generation_config.json", *_weight_files(folder)] if weights else []
    # The cache also remembers which files the repository lacks, so None means that the hub was never asked.
    unknown = [name for name in needed if try_to_load_from_cache(model, name, access.cache_dir, folder.name) is None]
    can_start = not unknown and all((folder / name).exists() for name in _ESSENTIAL_FILES)
    try:
        return _fetch_listing(model, folder, min(timeout, OPTIONAL_LISTING_SECONDS) if can_start else timeout, access)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if not any(folder.glob("*.json")) and (files := names.files_under(folder)):
            return files
        if unknown:
            raise StartupError(
                f"the cached {model} has no {unknown[0]}, and the hub can't be asked for it ({type(error).__name__}): "
                f"start once with the hub in reach, or name the folder {folder} to use it as it is"
            ) from error
        return None


def _kept_listing(folder: Path) -> list[str] | None:
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(_listing_file(folder).read_bytes()))
    return None


def _fetch_listing(model: str, folder: Path, timeout: float, access: HubAccess) -> list[str]:
    info = model_info(model, revision=folder.name, timeout=timeout, token=access.token)
    files = [one.rfilename for one in info.siblings or ()]
    with contextlib.suppress(OSError):  # a cache may be read-only
        _listing_file(folder).parent.mkdir(parents=True, exist_ok=True)
        _listing_file(folder).write_text(json.dumps(files))
    return files


def _listing_file(folder: Path) -> Path:
    """The list is kept beside the repository's snapshots, so that it is copied and deleted with them."""
    return folder.parent.parent / ".asyncllm" / f"{folder.name}.json"


def _download_missing(model: str, folder: Path, files: list[str], access: HubAccess) -> None:
    if missing := [name for name in files if not (folder / name).exists()]:
        _download(model, folder.name, missing, access)


def _download(model: str, revision: str | None, files: list[str], access: HubAccess) -> Path:
    if files:
        logger.info("Downloading %s of %s", ", ".join(files) if len(files) < 4 else f"{len(files)} files", model)
    patterns, cache, token = list(map(escape, files)), access.cache_dir, access.token
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, cache_dir=cache, token=token))


def _weight_files(folder: Path) -> list[str]:
    return sorted(set((read_index(folder) or {"": WEIGHTS_FILE}).values()))
