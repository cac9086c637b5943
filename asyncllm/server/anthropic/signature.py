"""The `signature` of a thinking block, which clients send back unread.

If a client asks us to omit the thinking, the signature carries it, so that the model still sees it in the next turn.
It is only encoded, and so is no secret from the client.
"""

import base64
from contextlib import suppress

EMPTY_SIGNATURE = "asyncllm:"  # some clients drop a thinking block whose signature is an empty string


def sign(hidden_thinking: str) -> str:
    return EMPTY_SIGNATURE + base64.b64encode(hidden_thinking.encode()).decode()


def hidden_thinking(signature: object) -> str:
    """Empty for another server's signature, which only that server can read."""
    if isinstance(signature, str) and signature.startswith(EMPTY_SIGNATURE):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(EMPTY_SIGNATURE)).decode()
    return ""
