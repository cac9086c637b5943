"""How an architecture is described. `settings.py` reads the keys that all have, so each states only the rest."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.metadata import Keys
from asyncllm.checkpoints.gguf.rope import rope_base

Config = dict[str, Any]  # as in config.json
Stored = Mapping[str, Any]  # an architecture's keys, without its name in front

KV_HEADS, MLP_SIZE = "attention.head_count_kv", "feed_forward_length"


class Reading(NamedTuple):
    """A file whose shared keys have been read, and ways to read those that several architectures have."""

    file: GgufFile
    keys: Keys
    layers: int
    config: Mapping[str, Any]  # what the shared keys gave
    spare_tensors: set[str]  # an architecture may add those that the decoder has no use for

    def has(self, layer: int, tensor: str) -> bool:
        return f"blk.{layer}.{tensor}" in self.file.tensors

    def window(self) -> int | None:
        return self.keys.count("attention.sliding_window") or None

    def layer_types(self, period: int, full_first: bool = False) -> list[str]:
        """Unless the file has a pattern, the last layer of every `period` has no window, or else the first."""

        def is_pattern(value: object) -> bool:
            return len(value) == self.layers if isinstance(value, list) else type(value) is int and value > 0

        pattern = self.keys.take("attention.sliding_window_pattern", period, "a period, or a list", is_pattern)
        if not isinstance(pattern, list):
            pattern = [(layer + (not full_first)) % pattern for layer in range(self.layers)]
        return ["sliding_attention" if has_window else "full_attention" for has_window in pattern]

    def layers_with_kv(self) -> list[bool]:
        """A hybrid's file may give its recurrent layers 0 KV heads. The other layers must agree."""
        heads = self.config["num_key_value_heads"]
        has_kv = [bool(own) for own in self.keys.sizes(KV_HEADS, self.layers, heads, least=0)]
        self.keys.allow(KV_HEADS, heads, [heads * own for own in has_kv])
        return has_kv

    def rotary_share(self, key: str = "rope.dimension_count", default: float = 1) -> Fraction:
        """How much of a head RoPE turns."""
        head_size = self.config["head_dim"]
        return Fraction(self.keys.size(key, int(head_size * default)), head_size)

    def ropes_by_layer_type(self, full: Config, sliding: Config) -> Config:
        """Only layers without a window get the file's scaling. `full` and `sliding` are further settings."""
        base = self.config["rope_theta"]
        full = {"rope_theta": base} | self.config["rope_scaling"] | full
        # This is YaRN's whole gain. Some of Laguna's files have 1 by mistake, and need the usual gain all the same.
        if full.get("rope_type") == "yarn" and (gain := self.keys.number("rope.scaling.yarn_attn_factor", 1)) != 1:
            full["attention_factor"] = gain
        sliding = {"rope_theta": rope_base(self.keys, "rope.freq_base_swa", base)} | sliding
        return {"rope_scaling": None, "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


class Architecture(NamedTuple):
    model_type: str  # of the family that runs it, unless `read` names another
    read: Callable[[Reading], Config] = lambda reading: {}
    # Mends the keys that much-used published files lack, or spell otherwise. Such a model is known by its sizes.
    correct: Callable[[Stored], Stored] = lambda stored: stored
    varying: tuple[str, ...] = ()  # the shared sizes that may differ by layer. `read` must handle them
    like_llama: bool = True  # it has RoPE and RMSNorm
    # The converter has reordered the rows of each query and key head, since llama.cpp's RoPE pairs neighbours.
    interleaves_heads: bool = False
    # The converter has put the first value head of every key head first, then every second one, and so on.
    tiles_value_heads: bool = False
    has_mlp: bool = True  # if not, every layer has experts, and the file need not give an MLP's size
    mlp_norm: str = "ffn_norm"  # the name of the norm before the feed-forward part
    final_norm: str = "output_norm"


def respelt(stored: Stored, spellings: Mapping[str, str]) -> dict[str, Any]:
    return {spellings.get(key, key): value for key, value in stored.items()}
