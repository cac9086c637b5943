"""How a checkpoint saved by sentence-transformers turns hidden states into one vector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from asyncllm.checkpoints.files import UnconfirmedFolder, parse_json, read_json, read_optional_json
from asyncllm.types.errors import StartupError

_TYPES: dict[str, Literal["LAST", "MEAN"]] = {"lasttoken": "LAST", "mean": "MEAN"}
_DEFAULT_FOLDER = "1_Pooling"
# Older checkpoints have a boolean for each mode, in place of `pooling_mode`.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Each of these, when set, changes the text that goes in or the vector that comes out.
_UNSUPPORTED_SETTINGS = {
    "config_sentence_transformers.json": ("truncate_dim",),
    "sentence_bert_config.json": ("do_lower_case", "processing_kwargs"),
}


@dataclass(frozen=True)
class PoolingConfig:
    """`type` and `normalize` are None if the checkpoint doesn't say."""

    type: Literal["LAST", "MEAN"] | None = None
    normalize: bool | None = None
    # These two are error messages. Neither keeps the model from generating.
    unsupported: str | None = None  # for every embedding request, if the checkpoint needs something that we lack
    unknown: str | None = None  # for a request that names no pooling type, if the file that would say is missing

    @classmethod
    def read(cls, folder: Path) -> Self:
        modules = _read_modules(folder)
        kinds = [kind for kind, _ in modules]
        path = dict(modules).get("Pooling", _DEFAULT_FOLDER)
        if not modules and not (folder / path / "config.json").exists():
            return cls._with_missing_file("modules.json", None) if isinstance(folder, UnconfirmedFolder) else cls()
        if modules and kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            return cls._needing(f"the modules {', '.join(kinds)} (modules.json)")
        if not (folder / path / "config.json").exists():
            return cls._with_missing_file(f"{path}/config.json", "Normalize" in kinds)
        modes = _modes(read_json(folder / path / "config.json"))
        if len(modes) != 1 or modes[0] not in _TYPES:
            return cls._needing(f"{' and '.join(modes)} pooling ({path}/config.json)")
        if setting := _unsupported_setting(folder):
            return cls._needing(setting)
        return cls(_TYPES[modes[0]], "Normalize" in kinds if modules else None)

    @classmethod
    def of_mode(cls, mode: str | None) -> Self:
        """For a checkpoint that records nothing but sentence-transformers' name of the mode."""
        return cls() if mode is None else cls(_TYPES[mode]) if mode in _TYPES else cls._needing(f"{mode} pooling")

    @classmethod
    def _with_missing_file(cls, file: str, normalize: bool | None) -> Self:
        remedy = "pass pooling_type, or for a hub model start once with the hub in reach"
        return cls(normalize=normalize, unknown=f"This model's pooling is not known, as {file} is missing: {remedy}")

    @classmethod
    def _needing(cls, what: str) -> Self:
        supported = "only lasttoken or mean pooling of the text as given is supported, with or without Normalize"
        return cls(unsupported=f"This model's embeddings need {what}: {supported}")


def _read_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and folder of each module in modules.json, in order.

    A class from the repository's own code keeps its full name, so it can't pass for one of sentence-transformers'.
    """
    if not (folder / "modules.json").exists():
        return []
    try:
        modules = [(module["type"], str(module["path"])) for module in parse_json(folder / "modules.json")]
        modules = [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
            for kind, path in modules
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise StartupError(f"{folder / 'modules.json'} must give each module's type and path") from error
    return [(kind, path) for kind, path in modules if kind != "Dropout"]


def _modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)] or "mean"
    return [str(mode) for mode in modes] if isinstance(modes, list) else [str(modes)]


def _unsupported_setting(folder: Path) -> str | None:
    for file, names in _UNSUPPORTED_SETTINGS.items():
        settings = read_optional_json(folder / file)
        for name in filter(settings.get, names):
            return f"{name} ({file})"
    # `include_prompt` needs no check: it matters only if there is a default prompt, and that is refused here.
    settings = read_optional_json(folder / "config_sentence_transformers.json")
    prompts, default = settings.get("prompts"), str(settings.get("default_prompt_name"))
    if isinstance(prompts, dict) and prompts.get(default):
        return f"the prompt {prompts[default]!r} before each text (default_prompt_name and include_prompt)"
    return None
