"""Orders requests so that those with a shared prefix are neighbours, and find it still in the prefix cache."""

import json
from collections.abc import Mapping

import xxhash

# What shapes the start of a prompt, roughly in the order in which a prompt has it.
_FIELDS = (
    *("model", "cache_salt", "chat_template_kwargs", "tools", "instructions", "system"),
    *("query", "queries", "text_1", "documents", "messages", "input", "prompt"),
)
PIECE_BYTES = 64


def prefix_key(body: Mapping[str, object]) -> bytes:
    """A short hash of each piece of the prompt. Two keys start alike for as long as their prompts do."""
    text = json.dumps([body.get(name) for name in _FIELDS], sort_keys=True).encode()
    return b"".join(xxhash.xxh32_digest(text[at : at + PIECE_BYTES]) for at in range(0, len(text), PIECE_BYTES))
