"""What Ray's prefix router sees of a request. It sends requests whose texts begin alike to the same replica."""

import msgspec
import xxhash

from asyncllm.server.api.billing_line import json_without_billing_line

ROUTED_BYTES = 2**19  # of a request's JSON. An agent's tools and system prompt alone can take 100 KB
PIECE_BYTES = 64  # about one block of tokens

_NONE = msgspec.Raw()


class RoutingFields(msgspec.Struct):
    """The parts of a prompt in all the APIs. They stay raw JSON, since the router only compares how prompts begin."""

    model: msgspec.Raw = _NONE
    cache_salt: msgspec.Raw = _NONE
    previous_response_id: str | None = None
    tools: msgspec.Raw = _NONE
    system: msgspec.Raw = _NONE
    instructions: msgspec.Raw = _NONE
    prompt: msgspec.Raw = _NONE
    messages: msgspec.Raw = _NONE
    input: msgspec.Raw = _NONE

    @classmethod
    def read(cls, body: bytes) -> "RoutingFields":
        try:
            return msgspec.json.decode(body, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # a replica will say what is wrong
            return cls()

    def text(self) -> str:
        """One character, a hash, for each piece of the prompt. The router then has 64 times less to keep and compare.

        The hash is seeded with the model's name and the salt, since requests that differ in those share no KV.
        """
        parts = (self.tools, self.system, self.instructions, self.prompt, self.messages, self.input)
        start = json_without_billing_line(b"".join(memoryview(part)[:ROUTED_BYTES] for part in parts)[:ROUTED_BYTES])
        seed = xxhash.xxh32_intdigest(bytes(self.model) + bytes(self.cache_salt))
        pieces = (start[at : at + PIECE_BYTES] for at in range(0, len(start), PIECE_BYTES))
        return "".join(chr(xxhash.xxh32_intdigest(piece, seed) % 2**15) for piece in pieces)
