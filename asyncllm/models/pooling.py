"""What sentence-transformers' files say: what goes before a text, how long it may be, and how it is pooled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeGuard

from asyncllm.checkpoints.files import UnconfirmedFolder, parse_json, read_json, read_optional_json
from asyncllm.types.errors import StartupError
from asyncllm.types.field_table import FieldTable
from asyncllm.types.pooling_params import PoolingType

_TYPES: dict[str, PoolingType] = {"lasttoken": "LAST", "mean": "MEAN", "cls": "CLS", "max": "MAX"}
_MODEL_FILE = "config_sentence_transformers.json"
# The first that exists counts. Old versions named it after the model's family.
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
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
_MODEL_FIELDS = FieldTable(refused={"truncate_dim": ()})
_TRANSFORMER_FIELDS = FieldTable(
    honoured={"max_seq_length", "do_lower_case", "modality_config"},
    harmless={"unpad_inputs"},
    refused={
        **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), ({},)),
        **dict.fromkeys(("tokenizer_args", "processor_kwargs", "processing_kwargs"), ({},)),
        **dict.fromkeys(("query_length", "document_length", "query_expansion"), ()),
        "transformer_task": ("feature-extraction", "sequence-classification"),
        "module_output_name": ("token_embeddings", "scores"),
    },
)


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
    uses_chat_template: bool | None = None  # whether a text is a chat's message, and the prompt its system message
    max_length: int | None = None  # in tokens
    score_activation: str | None = None  # of a cross-encoder: the full name of a class of torch

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = next((name for name in _TRANSFORMER_FILES if (folder / name).exists()), _TRANSFORMER_FILES[0])
        model, transformer = read_optional_json(folder / _MODEL_FILE), read_optional_json(folder / file)
        own = cls._read_pooling(folder)
        prompts = model.get("prompts") or {}
        length, modalities = transformer.get("max_seq_length"), transformer.get("modality_config")
        is_sound = {
            "prompts": _is_object_of(prompts, str | None),
            "max_seq_length": length is None or _is_length(length),
            "modality_config": modalities is None or _is_object_of(modalities, dict),
        }
        if malformed := [name for name, sound in is_sound.items() if not sound]:
            return cls(unsupported=f"This model's sentence-transformers files have malformed {', '.join(malformed)}")
        # sentence-transformers gives every model these two, if only as empty ones.
        texts = {"query": "", "document": ""} if model else {}
        texts |= {name: text or "" for name, text in prompts.items()}
        default, as_message = model.get("default_prompt_name"), (modalities or {}).get("message")
        refusal = _MODEL_FIELDS.refusal(_MODEL_FILE, model) or _TRANSFORMER_FIELDS.refusal(file, transformer)
        if default not in (None, *texts):
            refusal = f"{_MODEL_FILE}: default_prompt_name {default!r:.80} is not among the prompts"
        if as_message is not None and (as_message.get("format", "flat") != "flat" or not own.pools_prompt):
            refusal = f"{file}: messages with a structured format, or without include_prompt, are not supported"
        return replace(
            own,
            unsupported=own.unsupported or refusal,
            prompts=texts,
            default_prompt=texts.get(str(default), ""),
            lowercase=bool(transformer.get("do_lower_case")),
            uses_chat_template=None if modalities is None else as_message is not None,
            # Newer versions keep the length in the tokenizer's file.
            max_length=length or (_tokenizer_length(folder) if model else None),
            score_activation=model.get("activation_fn"),
        )

    @classmethod
    def _read_pooling(cls, folder: Path) -> Self:
        modules = _read_modules(folder)
        kinds = [kind for kind, _ in modules]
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


def _tokenizer_length(folder: Path) -> int | None:
    length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if _is_length(length) and length < 2**31 else None  # a huge one stands for none


def _is_length(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def _is_object_of(value: object, kind: type | UnionType) -> bool:
    return isinstance(value, dict) and all(isinstance(item, kind) for item in value.values())
