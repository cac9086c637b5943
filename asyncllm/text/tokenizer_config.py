"""Applies tokenizer_config.json and the other files beside tokenizer.json, as `transformers.AutoTokenizer` does.

tokenizer.json alone does not decide a model's tokens. The other files can add tokens, name the special ones, and say
whether a space goes before a text. A setting that would change the tokens, and is not implemented, is refused by name.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from asyncllm.types.errors import TokenizerError
from asyncllm.types.field_table import FieldTable

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# fmt: off
TOKENIZER_FIELDS = FieldTable(
    honoured={
        *_ROLES, "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens",
        "added_tokens_decoder", "split_special_tokens", "tokenizer_class", "add_prefix_space", "legacy",
        "chat_template", "model_max_length", "max_len", "truncation_side", "model_input_names",
        "do_lower_case", "strip_accents", "tokenize_chinese_chars",
    },
    harmless={
        # `transformers` also ignores these, and follows tokenizer.json.
        "add_bos_token", "add_eos_token", "errors", "use_default_system_prompt",
        # Nothing is padded, and only token ids are returned.
        "padding_side", "trim_offsets",
        # These name other sources of a vocabulary, which is always read from tokenizer.json, or code, which never runs.
        "vocab", "merges", "vocab_file", "merges_file", "tokenizer_file", "gguf_file", "auto_map", "processor_class",
        # Only `transformers`' own parsing of answers uses these, or sanitize_control_tokens, which is refused.
        "response_template", "response_schema", "chat_control_tokens",
        # `transformers` fills these in itself while it loads tokenizer.json.
        "post_processor", "tokenizer", "tokenizer_object", "tokenizer_padding", "tokenizer_truncation", "unk_id",
        "backend", "files_loaded", "name_or_path", "verbose",
    },
    refused={
        "sanitize_control_tokens": (False,),
        "clean_up_tokenization_spaces": (False,),
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": (False,),
        "fix_mistral_regex": (False,),
        "fast_tokenizer_files": ([],),
        "init_inputs": ([],),
    },
)
# fmt: on

# How Qwen3.5 splits a text. It differs from Qwen2 only in that combining marks, `\p{M}`, stay in their words.
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END_OF_TEXT = "<|endoftext|>"
_QWEN_CLASSES = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
# The special tokens that each class of tokenizer has unless its config names others.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    **dict.fromkeys(_QWEN_CLASSES, dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
}
_ENCODER_CLASS = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
# The tokenizer class that a model type gets if its files name none.
_DEFAULT_CLASS = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "gpt2": "GPT2Tokenizer",
    **_ENCODER_CLASS,
}
# The class that a model type gets whatever its files name. None means that tokenizer.json is used unchanged.
_FORCED_CLASS = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3", "granite", "olmo2", "olmo3")),
    **dict.fromkeys(("glm4", "glm4_moe", "glm4_moe_lite")),
}


def read_config(folder: Path, backend: Tokenizer) -> dict[str, Any]:
    """Reads tokenizer_config.json, and merges in the tokenizer class, its defaults and the older side files."""
    config, model = _read(folder / "tokenizer_config.json"), _read(folder / "config.json")
    _refuse_unsupported(config, model, backend)
    config["tokenizer_class"] = _tokenizer_class(config, model, backend)
    if "added_tokens_decoder" not in config:  # this newer field replaces special_tokens_map.json and added_tokens.json
        special_tokens = _read(folder / "special_tokens_map.json")
        listed = [*_extra_tokens(config), *_extra_tokens(special_tokens)]
        config |= special_tokens
        config["additional_special_tokens"] = listed
        special = {token.content for token in (*named_tokens(config).values(), *map(_special, listed))}
        added = backend.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {
            index: {"content": text, "special": text in special, "normalized": text not in special}
            for text, index in _read(folder / "added_tokens.json").items()
            if index not in added
        }
    defaults = _CLASS_TOKENS.get(config["tokenizer_class"], {})
    return {role: text for role, text in defaults.items() if backend.token_to_id(text) is not None} | config


def configure(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Changes `backend` in place. `config` must come from `read_config`."""
    _set_prefix_space(backend, config)
    if config["tokenizer_class"] == "Qwen3_5Tokenizer":
        _split_as_qwen3_5(backend)
    if config["tokenizer_class"] == "BertTokenizer":
        _normalize_as_bert(backend, config)
    _add_listed_tokens(backend, config["added_tokens_decoder"] or {})
    _add_special_tokens(backend, config)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))


def gives_token_types(config: Mapping[str, Any]) -> bool:
    """Whether the model is told which tokens belong to the second text of a pair."""
    if (names := config.get("model_input_names")) is None:
        return config.get("tokenizer_class") == "BertTokenizer"
    return "token_type_ids" in names


def named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The special tokens by role, from `bos_token` to a model's own, such as `boi_token`. Templates can use all."""
    named = {role: config.get(role) for role in _ROLES}
    named |= {role: token for role, token in config.items() if role.endswith("_token")}
    for name in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= config[name] if isinstance(config.get(name), dict) else {}
    return {role: _special(token) for role, token in named.items() if token and isinstance(token, str | dict)}


def _refuse_unsupported(config: Mapping[str, Any], model: Mapping[str, Any], backend: Tokenizer) -> None:
    effective = dict(config)
    # This setting changes only decoded text. `transformers` ignores it for BPE, and an encoder generates no text.
    if isinstance(backend.model, models.BPE) or str(model.get("model_type")) in _ENCODER_CLASS:
        effective["clean_up_tokenization_spaces"] = False
    # fix_mistral_regex changes only Mistral's large vocabularies, and only if their pattern is not yet the right one,
    # which has a class for capital letters.
    is_mistral = model.get("model_type") in ("mistral", "mistral3", "ministral")
    is_large_mistral = is_mistral and backend.get_vocab_size() > 100_000
    if not is_large_mistral or "{Lu}" in _pre_tokenizer_json(backend):
        effective["fix_mistral_regex"] = False
    if refusal := TOKENIZER_FIELDS.refusal("tokenizer_config.json", effective):
        raise TokenizerError(refusal, "name a tokenizer without it")


def _tokenizer_class(config: Mapping[str, Any], model: Mapping[str, Any], backend: Tokenizer) -> str | None:
    model_type = str(model.get("model_type"))
    if model_type in _FORCED_CLASS:
        return _FORCED_CLASS[model_type]
    named = config.get("tokenizer_class") or model.get("tokenizer_class") or _DEFAULT_CLASS.get(model_type, "")
    name = str(named).removesuffix("Fast")
    # Byte-level vocabularies are often saved as LlamaTokenizer, but that class's rules are for SentencePiece ones.
    return None if name == "LlamaTokenizer" and '"ByteLevel"' in _pre_tokenizer_json(backend) else name


def _set_prefix_space(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Sets whether a space is put before a text. Only for these classes does the config overrule tokenizer.json."""
    if config["tokenizer_class"] in ("GPT2Tokenizer", "RobertaTokenizer", *_QWEN_CLASSES):
        first = backend.pre_tokenizer
        steps: Any = first if isinstance(first, pre_tokenizers.Sequence) else [first]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(config.get("add_prefix_space"))
    elif config["tokenizer_class"] == "LlamaTokenizer":
        spaced = config.get("add_prefix_space") is not False
        # `legacy` puts a space after each special token as well.
        scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        unspacing = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*unspacing, decoders.Strip(" ", left=1)] if spaced else unspacing)
    elif config["tokenizer_class"] == "XLMRobertaTokenizer":
        scheme = "never" if config.get("add_prefix_space") is False else "always"
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(words)


def _normalize_as_bert(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )


def _split_as_qwen3_5(backend: Tokenizer) -> None:
    """Fine-tunes and quantized copies that were saved as `Qwen2Tokenizer` have Qwen2's pattern in tokenizer.json."""
    steps = backend.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Split):
        steps[0] = pre_tokenizers.Split(Regex(QWEN3_5_WORDS), "isolated")


def _add_listed_tokens(backend: Tokenizer, listed: Mapping[Any, Mapping[str, Any]]) -> None:
    tokens = {int(index): _token(listed[index]) for index in sorted(listed, key=int)}
    new = {index: token.content for index, token in tokens.items() if backend.token_to_id(token.content) is None}
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    backend.add_tokens([token for token in tokens.values() if repr(token) not in present])
    for index, text in new.items():
        if (given := backend.token_to_id(text)) != index:
            raise TokenizerError(
                f"added_tokens_decoder or added_tokens.json gives {text!r} the id {index}, but after tokenizer.json's "
                f"tokens it would have {given}",
                "make the files agree, or name another tokenizer",
            )


def _add_special_tokens(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Marks the named tokens as special. One that was already added keeps its flags, such as `lstrip`."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    named = [added.get(token.content, token) for token in named_tokens(config).values()]
    extra = [token for token in map(_special, _extra_tokens(config)) if token.content not in added]
    backend.add_special_tokens([token for token in named if not (token.special and token.content in added)] + extra)


def _extra_tokens(config: Mapping[str, Any]) -> list[Any]:
    lists = (config.get(name) for name in ("extra_special_tokens", "additional_special_tokens"))
    return [token for tokens in lists if isinstance(tokens, list) for token in tokens]


def _special(token: str | Mapping[str, Any]) -> AddedToken:
    return _token({**({"content": token} if isinstance(token, str) else token), "special": True})


def _token(saved: Mapping[str, Any]) -> AddedToken:
    names = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(**{name: saved[name] for name in names if name in saved})


def _pre_tokenizer_json(backend: Tokenizer) -> str:
    return backend.pre_tokenizer.__getstate__().decode() if backend.pre_tokenizer else ""


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
