"""What the files beside tokenizer.json say, applied to it as `AutoTokenizer` applies them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from asyncllm.types.errors import StartupError
from asyncllm.types.field_table import FieldTable

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# fmt: off
TOKENIZER_FIELDS = FieldTable(
    honoured={
        *_ROLES, "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens",
        "added_tokens_decoder", "split_special_tokens", "tokenizer_class", "add_prefix_space", "legacy",
        "chat_template", "model_max_length", "max_len", "truncation_side",
    },
    harmless={
        # tokenizer.json decides these, in `transformers` too
        "add_bos_token", "add_eos_token", "errors", "use_default_system_prompt",
        # Nothing is padded, and only token ids are returned
        "padding_side", "model_input_names",
        # Other sources of a vocabulary, and of code, which is never run
        "vocab", "merges", "vocab_file", "merges_file", "tokenizer_file", "gguf_file", "auto_map", "processor_class",
        # For the library's own parsing of answers, and for sanitize_control_tokens
        "response_template", "response_schema", "chat_control_tokens",
        # What the library passes to itself, from tokenizer.json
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

_END_OF_TEXT = "<|endoftext|>"
# The special tokens that each class of tokenizer has unless its config names others.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
}
# By model type: the class if none is named, and the class whichever is named. None is tokenizer.json as it stands.
_DEFAULT_CLASS = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    "qwen3": "Qwen2Tokenizer",
    "gpt2": "GPT2Tokenizer",
}
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", "mistral": None, "phi3": None}


def read_config(folder: Path, backend: Tokenizer) -> dict[str, Any]:
    """tokenizer_config.json, with the class that applies, its defaults, and what the older side files add."""
    config, model = _read(folder / "tokenizer_config.json"), _read(folder / "config.json")
    _refuse_what_we_lack(config, model, backend)
    config["tokenizer_class"] = _tokenizer_class(config, model, backend)
    if "added_tokens_decoder" not in config:  # which replaced the two files that follow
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
    """`config` is what `read_config` gave."""
    _set_prefix_space(backend, config)
    _add_listed_tokens(backend, config["added_tokens_decoder"] or {})
    _add_special_tokens(backend, config)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))


def named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The usual roles, then the model's own, such as `boi_token`. A chat template sees them all."""
    named = {role: config.get(role) for role in _ROLES}
    named |= {role: token for role, token in config.items() if role.endswith("_token")}
    for name in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= config[name] if isinstance(config.get(name), dict) else {}
    return {role: _special(token) for role, token in named.items() if token and isinstance(token, str | dict)}


def _refuse_what_we_lack(config: Mapping[str, Any], model: Mapping[str, Any], backend: Tokenizer) -> None:
    effective = dict(config)
    if isinstance(backend.model, models.BPE):  # for which `transformers` skips the clean-up
        effective["clean_up_tokenization_spaces"] = False
    # The fix is for the large vocabulary of Mistral's later models, whose own pattern tells capitals apart.
    if model.get("model_type") != "mistral" or backend.get_vocab_size() <= 100_000 or "{Lu}" in _state(backend):
        effective["fix_mistral_regex"] = False
    if refusal := TOKENIZER_FIELDS.refusal("tokenizer_config.json", effective):
        raise StartupError(f"{refusal}: name a tokenizer without it with --tokenizer")


def _tokenizer_class(config: Mapping[str, Any], model: Mapping[str, Any], backend: Tokenizer) -> str | None:
    model_type = str(model.get("model_type"))
    if model_type in _FORCED_CLASS:
        return _FORCED_CLASS[model_type]
    named = config.get("tokenizer_class") or model.get("tokenizer_class") or _DEFAULT_CLASS.get(model_type, "")
    name = str(named).removesuffix("Fast")
    # Byte-level vocabularies are often saved under Llama's class, which is for SentencePiece's kind.
    return None if name == "LlamaTokenizer" and '"ByteLevel"' in _state(backend) else name


def _set_prefix_space(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Whether a space goes before a text. Only these classes take that from the config, over tokenizer.json."""
    if config["tokenizer_class"] in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        first = backend.pre_tokenizer
        steps: Any = first if isinstance(first, pre_tokenizers.Sequence) else [first]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = bool(config.get("add_prefix_space"))
    elif config["tokenizer_class"] == "LlamaTokenizer":
        spaced = config.get("add_prefix_space") is not False
        # The legacy way puts a space after each special token as well.
        scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        unspacing = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*unspacing, decoders.Strip(" ", left=1)] if spaced else unspacing)


def _add_listed_tokens(backend: Tokenizer, listed: Mapping[Any, Mapping[str, Any]]) -> None:
    tokens = {int(index): _token(listed[index]) for index in sorted(listed, key=int)}
    new = {index: token.content for index, token in tokens.items() if backend.token_to_id(token.content) is None}
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    backend.add_tokens([token for token in tokens.values() if repr(token) not in present])
    for index, text in new.items():
        if (given := backend.token_to_id(text)) != index:
            raise StartupError(
                f"added_tokens_decoder or added_tokens.json gives {text!r} the id {index}, but after tokenizer.json's "
                f"tokens it would have {given}: make the files agree, or name another tokenizer with --tokenizer"
            )


def _add_special_tokens(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """A token that is already added keeps how it treats the spaces around it."""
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


def _state(backend: Tokenizer) -> str:
    """The pre-tokenizer, as JSON."""
    return backend.pre_tokenizer.__getstate__().decode() if backend.pre_tokenizer else ""


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
