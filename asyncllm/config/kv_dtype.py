"""The names that `--kv-cache-dtype` takes."""

# vLLM's plain fp8 has one scale for a whole layer. Ours has one for each token and head, so it rounds no worse.
_EIGHT_BITS = {
    **dict.fromkeys(("int8", "int8_per_token_head"), "int8"),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_per_token_head"), "float8_e4m3fn"),
}
# As in vLLM, a 16-bit name only confirms the model's own type.
NAMES = ("auto", *_EIGHT_BITS, "bfloat16", "float16")


def eight_bit_type(name: str) -> str | None:
    """Torch's name for the type of the codes, or None if the KV has the model's own type."""
    return _EIGHT_BITS.get(name)
