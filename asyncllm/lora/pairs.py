"""Reads one A and B from an adapter's file, with the rank and the scale that its options give them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from asyncllm.lora.options import CONFIG_FILE
from asyncllm.lora.targets import LoraPair, Target, Targets
from asyncllm.lora.tensors import checked_slice, pair_keys


class PairReader:
    def __init__(self, file: Any, config: Mapping[str, Any], targets: Targets) -> None:
        self.file, self.config, self._targets = file, config, targets

    def of_module(self, module: str, target: Target) -> LoraPair:
        """`target_parameters` may name a module's weight. That gives the same tensors as naming the module."""
        weight = f"{module}.weight"
        if not any(f".{weight}".endswith(f".{one}") for one in self.config.get("target_parameters") or ()):
            return self.read(module, module, target)
        if self._targets.transposed:  # PEFT would take its inputs for its outputs
            raise ValueError(f"target_parameters names {weight}, which is stored transposed: use target_modules")
        return self.read(module, weight, target)

    def read(self, module: str, name: str, target: Target, count: int = 1) -> LoraPair:
        """`name` is what the options' patterns are matched with. The tensors hold `count` times the rank."""
        config, targets = self.config, self._targets
        rank, alpha = self._option("r", "rank_pattern", name), self._option("lora_alpha", "alpha_pattern", name)
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or not abs(alpha) < 2**63:
            raise ValueError(f"{CONFIG_FILE}: r = {rank!r:.40} and lora_alpha = {alpha!r:.40} are not valid for {name}")
        if rank > targets.max_rank:
            raise ValueError(f"{name} has rank {rank}, and max_lora_rank is {targets.max_rank}: raise --max-lora-rank")
        scale = target.scale * alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        a_key, b_key = pair_keys(module, target.is_embedding)
        a = checked_slice(self.file, a_key, count * rank, target.inputs)[:].to(targets.dtype)
        b = (checked_slice(self.file, b_key, target.outputs, count * rank)[:].float() * scale).to(targets.dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"the tensors of {name} are not finite in {targets.dtype}")
        return a, b

    def _option(self, option: str, patterns: str, name: str) -> Any:
        """The value of the first of `patterns` that matches the end of `name`, or else of `option`."""
        try:
            for pattern, value in (self.config.get(patterns) or {}).items():
                if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name):
                    return value
        except (AttributeError, re.error) as error:
            raise ValueError(f"{CONFIG_FILE}: {patterns} must map regular expressions to numbers") from error
        return self.config.get(option, 8)
