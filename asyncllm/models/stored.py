"""A model's files, whichever way they are stored: as a folder in `transformers`' format, or as GGUF."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from asyncllm.checkpoints.files import OnlyGgufError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.checkpoints.gguf.corrections import corrected
from asyncllm.checkpoints.gguf.file import open_gguf
from asyncllm.checkpoints.gguf.settings import GgufSettings, read_settings
from asyncllm.checkpoints.gguf.vocabulary import build_tokenizer
from asyncllm.checkpoints.gguf.weights import GgufWeights
from asyncllm.checkpoints.gguf_lookup import find_gguf, names_gguf
from asyncllm.checkpoints.hub_access import DEFAULT_ACCESS, HubAccess
from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.checkpoints.schemes.detection import is_quantized
from asyncllm.checkpoints.source import WeightSource
from asyncllm.models import gguf
from asyncllm.models.config import ModelConfig
from asyncllm.models.gguf_tensors import wanted_tensors
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError

if TYPE_CHECKING:
    from asyncllm.checkpoints.schemes.scheme import Scheme

LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")


class StoredModel(ABC):
    path: Path  # `find_model` gives the same model for it

    @abstractmethod
    def read_config(self, generation_folder: Path | None = None) -> ModelConfig:
        """The generation_config.json of `generation_folder` takes the place of the model's own defaults."""

    @abstractmethod
    def load_tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        """`chat_template` is a template or the path of one; it replaces the model's own."""

    @abstractmethod
    def read_quantization(self) -> str | None:
        """What its weights will give as their `quantization`. A scheme that we can't read is refused here."""

    @abstractmethod
    def open_weights(self) -> WeightSource: ...


class FolderModel(StoredModel):
    def __init__(self, folder: Path) -> None:
        self.path = folder

    def read_config(self, generation_folder: Path | None = None) -> ModelConfig:
        return ModelConfig.read(self.path, generation_folder)

    def load_tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return Tokenizer.load(self.path, chat_template)

    def read_quantization(self) -> str | None:
        return self._scheme.name if self._scheme else None

    def open_weights(self) -> WeightSource:
        if self._scheme is None:
            return Checkpoint(self.path)
        from asyncllm.checkpoints.schemes.source import QuantizedCheckpoint

        return QuantizedCheckpoint(self.path, self._scheme)

    @cached_property
    def _scheme(self) -> "Scheme | None":
        if not is_quantized(self.path):
            return None
        from asyncllm.checkpoints.schemes.config import find_scheme

        return find_scheme(self.path)


class GgufModel(StoredModel):
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, corrected(open_gguf(path))

    def read_config(self, generation_folder: Path | None = None) -> ModelConfig:
        config, _ = self._checked
        return gguf.read_config(self._file, self._settings, generation_folder) if generation_folder else config

    def load_tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return build_tokenizer(self._file.metadata, chat_template)

    def read_quantization(self) -> str | None:
        return self._checked[1].quantization

    def open_weights(self) -> WeightSource:
        _, weights = self._checked
        weights.log_widening()
        return weights

    @cached_property
    def _settings(self) -> GgufSettings:
        return read_settings(self._file)

    @cached_property
    def _checked(self) -> tuple[ModelConfig, GgufWeights]:
        """The config is checked against the tensors, so that nothing is ever sized by a false claim in it."""
        file, settings = self._file, self._settings
        config = gguf.read_config(file, settings, None)
        return config, GgufWeights(file, wanted_tensors(file, settings.architecture, config), settings.spare_tensors)


def find_model(
    name: str | Path,
    revision: str | None = None,
    load_format: str = "auto",
    *,
    check: Callable[[StoredModel], object] = lambda model: None,
    access: HubAccess = DEFAULT_ACCESS,
) -> StoredModel:
    """Where there are both safetensors and GGUF, `auto` takes the safetensors.

    Before safetensors are downloaded, `check` gets the model without them, and can raise to save the download.
    """
    if load_format not in LOAD_FORMATS:
        raise StartupError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {load_format!r}")
    if load_format != "gguf" and not names_gguf(str(name)):
        weights = load_format != "dummy"
        with suppress(OnlyGgufError):
            folder = find_folder(
                name, revision, weights=weights, check=lambda at: check(FolderModel(at)), access=access
            )
            return FolderModel(folder)
    if load_format == "safetensors":
        raise OnlyGgufError(name)
    return GgufModel(find_gguf(str(name), revision, access))


def find_tokenizer(name: str | Path, revision: str | None, access: HubAccess) -> StoredModel:
    """Downloads no weights, unless a GGUF file is all that holds the tokenizer."""
    if not names_gguf(str(name), needed=("tokenizer.json",)):
        with suppress(OnlyGgufError):
            return FolderModel(find_folder(name, revision, weights=False, access=access))
    return GgufModel(find_gguf(str(name), revision, access))
