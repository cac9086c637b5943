"""The tokenizer's keys in a GGUF file, as JSON. They are refused in one line, or give a tokenizer that works."""

import json
from unittest.mock import patch

from asyncllm.checkpoints.gguf import vocabulary
from asyncllm.types.errors import StartupError
from tests.fuzz.target import Target

TEXT = " ab  a<s>b é\n12<0x61>"
SEEDS = [
    {"model": "gpt2", "pre": "llama3", "tokens": ["<s>", "a", "b", "ab", "Ġ"], "merges": ["a b"], "bos_token_id": 0},
    {"model": "gpt2", "pre": "qwen2", "tokens": ["é", "a", "[PAD2]", "aa"], "token_type": [4, 1, 5, 1], "merges": []},
    {
        "model": "llama",
        "tokens": ["?", "<s>", "▁", "a", "▁a"],
        "token_type": [2, 3, 1, 1, 1],
        "scores": [0, 0, 1, 2, 3],
    },
    {"model": "gemma4", "tokens": ["a", "b", "ab", "<0x0A>"], "merges": ["a b"], "eos_token_id": 1},
]
KEYS = ["add_bos_token", "add_eos_token", "add_space_prefix", "unknown_token_id", "padding_token_id"]


def is_storable(value, depth=0):
    """Whether a GGUF file can hold it."""
    if isinstance(value, list):
        return not depth and all(is_storable(one, 1) for one in value)
    return isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**64)


def check(data):
    try:
        fields = json.loads(data.decode(errors="surrogateescape"))
    except (ValueError, RecursionError):
        return
    if not isinstance(fields, dict):
        return
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if is_storable(value)}
    try:
        tokenizer = vocabulary.build_tokenizer(metadata, None)
    except StartupError as error:
        message = str(error)
    else:
        message, tokens = "", metadata["tokenizer.ggml.tokens"]
        assert all(tokens[token] == text for text, token in tokenizer.get_vocab().items())
        assert max(tokenizer.encode(TEXT), default=0) < len(tokens)
        tokenizer.decode(range(len(tokens)))
        list(map(tokenizer.token_bytes, range(len(tokens))))
    assert message.isprintable()


def seeds():
    return [json.dumps(seed, ensure_ascii=False, separators=(",", ":")).encode() for seed in SEEDS]


def trust_the_merges():
    def unchecked(tokens):
        return [tuple(merge.split(" ", 1)) for merge in tokens.array("merges", str)]

    return patch.object(vocabulary, "listed_merges", unchecked)


WORDS = [*(f'"{key}":{value},' for key in KEYS for value in ("true", "false", 1)), '"",', '" ",', "NaN", "-1", "▁"]
VOCABULARIES = Target(check, seeds, trust_the_merges, [word.encode() for word in WORDS])
