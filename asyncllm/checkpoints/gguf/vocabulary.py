"""Builds a model's tokenizer and chat templates from the metadata of its GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from asyncllm.checkpoints.gguf.generation import END_TOKENS
from asyncllm.checkpoints.gguf.literal_tokens import ALPHABET, LiteralTokenizer, looks_like_bytes
from asyncllm.checkpoints.gguf.merges import SPACE, derived_merges, listed_merges
from asyncllm.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from asyncllm.checkpoints.gguf.token_list import PREFIX, TokenList, is_unicode, malformed, quoted
from asyncllm.text.chat_template import read_override
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError

_TEMPLATE = "tokenizer.chat_template"
_UNSUPPORTED = ("precompiled_charsmap", "remove_extra_whitespaces")  # these change a text before it is split
_USUAL_PRE_TOKENIZERS = {"mistral3": "tekken", "lfm2": "lfm2"}  # by architecture
_MARKER = re.compile(r"<.+>|\[.+\]")
# Phi-3 drops the white space after each of its added tokens but these. Its files don't record that.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Mapping[str, Any], chat_template: str | None) -> Tokenizer:
    """`chat_template` is a template or the path of one; it replaces the model's own."""
    kind = metadata.get(PREFIX + "model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise malformed("model", "is missing" if kind is None else f"is {quoted(kind)}, which is not supported")
    for key in _UNSUPPORTED:
        if metadata.get(PREFIX + key):
            raise malformed(key, "is not supported")
    if kind == "llama" and metadata.get(PREFIX + "pre") == "gemma4":  # as Ollama spells it
        kind = "gemma4"
    if kind == "gemma4":  # it needs BOS, though its first files say that it does not
        metadata = {key: value for key, value in metadata.items() if key != PREFIX + "add_bos_token"}
    tokens = TokenList(metadata)
    if kind == "gpt2":
        rules = _find_pre_tokenizer(tokens, metadata.get("general.architecture"))
        backend, adds_bos = _byte_level(tokens, rules), rules.adds_bos
    else:
        # Gemma puts no space before a text. Ollama's files of it don't record that.
        is_gemma = kind == "gemma4" or metadata.get("general.architecture") in ("gemma2", "gemma3")
        spaced = tokens.value("add_space_prefix", bool, not is_gemma)
        merges = derived_merges(tokens) if kind == "llama" else listed_merges(tokens)
        backend, adds_bos = _sentencepiece(tokens, merges, spaced), True
    # Some Phi-3 models were converted to Llama's architecture, and only their tokens tell.
    is_phi3 = metadata.get("general.architecture") == "phi3" or "<|placeholder1|>" in tokens.added
    _add_tokens(backend, tokens, is_phi3 and kind == "llama")

    bos, eos = _added_around(tokens, "bos", adds_bos), _added_around(tokens, "eos", False)
    backend.post_processor = processors.TemplateProcessing([*bos, "$A", *eos], special_tokens=[*(bos | eos).items()])
    if chat_template is None:
        templates = _templates(metadata, tokens.roles["bos_token"] if bos else None)
    else:
        templates = {"default": read_override(chat_template)}
    is_misread = kind == "gpt2" and any(map(looks_like_bytes, tokens.added))
    return (LiteralTokenizer if is_misread else Tokenizer)(backend, tokens.roles, templates)


def _find_pre_tokenizer(tokens: TokenList, architecture: object) -> PreTokenizer:
    name = tokens.value("pre", str, "")
    if name in ("", "default"):  # as in Ollama's files
        name = _USUAL_PRE_TOKENIZERS.get(str(architecture), name)
    if name not in PRE_TOKENIZERS:
        raise malformed("pre", f"is {quoted(name)}, which is not a known pre-tokenizer" if name else "is missing")
    return PRE_TOKENIZERS[name]


def _byte_level(tokens: TokenList, rules: PreTokenizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(tokens.ids, listed_merges(tokens), ignore_merges=rules.ignore_merges))
    if rules.nfc:
        backend.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    # SmolLM has no token for some control characters. Such a byte is lost, and llama.cpp merges nothing across it.
    if missing := "".join(rf"\x{{{ord(byte):x}}}" for byte in sorted(ALPHABET) if byte not in tokens.ids):
        steps.append(pre_tokenizers.Split(Regex(f"[{missing}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(tokens: TokenList, merges: list[tuple[str, str]], spaced: bool) -> tokenizers.Tokenizer:
    """If `spaced`, a space is put before the text, and after each added token that no space follows."""
    unknown = tokens.roles.get("unk_token")
    options = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    backend = tokenizers.Tokenizer(models.BPE(tokens.ids, merges, byte_fallback=True, **options))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    unspacing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*unspacing, decoders.Strip(" ", left=1)] if spaced else unspacing)
    if spaced:
        # Metaspace adds its character only where there is none. The normalizer leaves no plain space, so the first step
        # always adds one, as SentencePiece does. Mistral's templates write the space after [INST] themselves, and the
        # model never saw two there.
        steps = [(" ", "first"), (SPACE, "always")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(*step, split=False) for step in steps]
        )
    return backend


def _add_tokens(backend: tokenizers.Tokenizer, tokens: TokenList, is_phi3: bool) -> None:
    # Some files give a special token the type of ordinary text. Others pad with a real word, which must stay one.
    with_role = [text for text in tokens.roles.values() if _MARKER.fullmatch(text)]
    known = sorted(text for text in (*END_TOKENS, "<start_of_turn>") if text in tokens.ids)
    added = dict.fromkeys(known, True) | tokens.added | dict.fromkeys(with_role, True)
    backend.add_tokens(
        [
            AddedToken(text, special=special, normalized=False, rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACE)
            for text, special in added.items()
        ]
    )


def _added_around(tokens: TokenList, name: str, default: bool) -> dict[str, int]:
    """The id of "bos" or "eos", under that name, if every text gets that token."""
    text = tokens.roles.get(f"{name}_token")
    if not tokens.value(f"add_{name}_token", bool, default and text is not None):
        return {}
    if text is None:
        raise malformed(f"add_{name}_token", f"is set, but {name}_token_id names no token")
    return {name: tokens.ids[text]}


def _templates(metadata: Mapping[str, Any], bos: str | None) -> dict[str, str]:
    """`bos` is the token that starts every text, if there is one."""
    templates = {}
    for key, source in metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(source, str) or not is_unicode(source):
                raise StartupError(f"The GGUF file's {quoted(key)} is not text: give a template with --chat-template")
            # llama.cpp adds BOS to a conversation too, so some converters take it out of the template. The comment and
            # its line end print nothing, and keep the template's first line at the start of a line.
            lacks_bos = bos is not None and "bos_token" not in source and bos not in source
            if source:
                templates[key[len(_TEMPLATE) + 1 :] or "default"] = "{{ bos_token }}{# #}\n" * lacks_bos + source
    return templates
