"""GGUF metadata for tokenizers: two small ones, and one made from a tokenizer.json."""

import json

from tokenizers import pre_tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def metadata_of(**fields):
    """A field of None is left out."""
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def small_byte_level(more=None, **fields):
    """`more` has further tokens, with their types. No merge leads to "cab"."""
    merges = ["a b", "Ġ a", "Ġa b", "1 2"]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges), "cab"]
    tokens = {"<s>": CONTROL, "</s>": CONTROL, "<think>": USER_DEFINED} | dict.fromkeys(words, NORMAL) | (more or {})
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": merges, "bos_token_id": 0, "eos_token_id": 1}
    return metadata_of(**{"tokens": list(tokens), "token_type": list(tokens.values())} | usual | fields)


def small_sentencepiece(more=None, **fields):
    """The scores prefer "bc" to "ab", against the order of their ids."""
    scored = {"▁▁": -1e9, "▁a": -1.0, "ab": -3.0, "bc": -2.0, "▁b": -4.0} | dict.fromkeys("▁abc", -9.0)
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokens |= dict.fromkeys(scored, NORMAL) | {"[INST]": CONTROL} | (more or {})
    usual = {"model": "llama", "pre": "default", "scores": [scored.get(token, 0.0) for token in tokens]}
    return metadata_of(**{"tokens": list(tokens), "token_type": list(tokens.values())} | usual | fields)


def converted(tokenizer_json, **fields):
    """What llama.cpp's converter writes for a byte-level tokenizer."""
    saved = json.loads(tokenizer_json)
    added = {token["content"]: token for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [NORMAL if text not in added else CONTROL if added[text]["special"] else USER_DEFINED for text in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in saved["model"]["merges"]]
    return metadata_of(model="gpt2", tokens=tokens, token_type=types, merges=merges, **fields)
