"""The settings of multi-head latent attention (MLA). `layers/latent_attention.py` says what it computes."""

from typing import NamedTuple, Self

from asyncllm.models.rope import Rope, yarn_gain
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError


class LatentConfig(NamedTuple):
    """All of it is in the key of stored chunks, in this order."""

    query_rank: int  # the queries pass through this many values, or 0 if they are projected directly
    size: int  # of the latent
    rotary_size: int  # the part of a query or key head that RoPE turns
    plain_size: int  # the rest of it
    value_size: int
    interleaved: bool  # RoPE pairs neighbours, where Llama pairs the first half with the second

    @classmethod
    def read(cls, settings: CheckedSettings) -> Self:
        size, values = settings.size, settings.values
        latent = cls(
            query_rank=size("q_lora_rank") if "q_lora_rank" in values else 0,
            size=size("kv_lora_rank"),
            rotary_size=size("qk_rope_head_dim"),
            plain_size=size("qk_nope_head_dim"),
            value_size=size("v_head_dim"),
            interleaved=bool(values.get("rope_interleave")),
        )
        # The cache keeps a token's vector as two halves of an even size, and RoPE turns only the first.
        if latent.cached_size % 4 or latent.rotary_size > latent.size:
            raise StartupError(
                f"config.json: kv_lora_rank ({latent.size}) must be at least qk_rope_head_dim ({latent.rotary_size}), "
                "and their sum a multiple of 4"
            )
        return latent

    @property
    def cached_size(self) -> int:
        return self.rotary_size + self.size

    def attention_scale(self, rope: Rope) -> float:
        """YaRN's `mscale_all_dim` scales the whole of both the query and the key, not only their rotary parts."""
        scale: float = (self.plain_size + self.rotary_size) ** -0.5
        if rope["rope_type"] == "default" or "factor" not in rope:
            return scale
        return scale * yarn_gain(rope, CheckedSettings(rope, {}).number("mscale_all_dim", 0)) ** 2
