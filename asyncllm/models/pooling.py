"""What sentence-transformers' files say: what goes before a text, how long it may be, and how it is pooled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from asyncllm.checkpoints.files import UnconfirmedFolder, parse_json, read_json, read_optional_json
from asyncllm.types.errors import StartupError
from asyncllm.types.pooling_params import PoolingType

_TYPES: dict[str, PoolingType] = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS", "max": "MAX"}
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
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
_UNSUPPORTED_SETTINGS = {_MODEL_FILE: ("truncate_dim",), _TRANSFORMER_FILE: ("processing_kwargs",)}


@dataclass(frozen=True)
class PoolingConfig:
    """`type` and `normalize` are None if the checkpoint doesn't say."""

    type: PoolingType | None = None
    normalize: bool | None = None
    # These two are error messages. Neither keeps the model from generating.
    unsupported: str | None = None  # for every embedding request, if the checkpoint needs something that we lack
    unknown: str | None = None  # for a request that names no pooling type, if the file that would say is missing
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name: a text to put before the user's
    default_prompt: str = ""
    pools_prompt: bool = True  # whether such a text's tokens are pooled too
    lowercase: bool = False
    max_length: int | None = None  # in tokens
    score_activation: str | None = None  # of a cross-encoder: the full name of a class of torch

    @classmethod
    def read(cls, folder: Path) -> Self:
        model, transformer = (read_optional_json(folder / name) for name in (_MODEL_FILE, _TRANSFORMER_FILE))
        prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
        if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
            raise StartupError(f"{_MODEL_FILE}: prompts must map names to texts")
        if default not in (None, *prompts):
            raise StartupError(f"{_MODEL_FILE}: default_prompt_name {default!r:.80} is not among the prompts")
        if (length := transformer.get("max_seq_length")) is not None and not (type(length) is int and length > 0):
            raise StartupError(f"{_TRANSFORMER_FILE}: max_seq_length must be a positive integer, not {length!r:.80}")
        return replace(
            cls._read_pooling(folder),
            prompts={name: text or "" for name, text in prompts.items()},
            default_prompt=prompts.get(default) or "",
            lowercase=bool(transformer.get("do_lower_case")),
            # Newer versions keep the length in the tokenizer's file.
            max_length=length or (_tokenizer_length(folder) if model else None),
            score_activation=model.get("activation_fn"),
        )

    @classmethod
    def _read_pooling(cls, folder: Path) -> Self:
        modules = _read_modules(folder)
        kinds = [kind for kind, _ in modules]
        if setting := _unsupported_setting(folder):
            return cls._needing(setting)
        if kinds == ["Transformer"]:  # a cross-encoder
            return cls()
        path = dict(modules).get("Pooling", _DEFAULT_FOLDER)
        if not modules and not (folder / path / "config.json").exists():
            return cls._with_missing_file("modules.json", None) if isinstance(folder, UnconfirmedFolder) else cls()
        if modules and kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            return cls._needing(f"the modules {', '.join(kinds)} (modules.json)")
        if not (folder / path / "config.json").exists():
            return cls._with_missing_file(f"{path}/config.json", "Normalize" in kinds)
        modes = _modes(settings := read_json(folder / path / "config.json"))
        if len(modes) != 1 or modes[0] not in _TYPES:
            return cls._needing(f"{' and '.join(modes)} pooling ({path}/config.json)")
        pools_prompt = settings.get("include_prompt") is not False
        return cls(_TYPES[modes[0]], "Normalize" in kinds if modules else None, pools_prompt=pools_prompt)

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
        supported = f"only one of {', '.join(_TYPES)} pooling is supported, with or without Normalize"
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
    return None


def _tokenizer_length(folder: Path) -> int | None:
    length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and 0 < length < 2**31 else None  # a huge one stands for none
