"""Chooses each token's experts. The least change to a logit can change the choice, so nothing here is rounded."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.models.experts_config import ExpertsConfig
from asyncllm.models.families.mixture import ExpertNames
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.ops.operands import Matrix, Router

MAX_TERMS = 3  # three 16-bit floats have all the 24 bits of a float32


class Routing(NamedTuple):
    """Both are `[rows, top_k]`."""

    choices: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False)
class ExpertRouter:
    rule: Router
    logit_cap: float
    matrix: Matrix  # the terms of `split_into_terms`, side by side
    repeats: Tensor | None  # the columns that give each term a copy of the input, if there are several

    def route(self, fwd: ForwardPass, x: Tensor) -> Routing:
        ops, top_k, repeated = fwd.ops, self.rule.top_k, x
        if self.repeats is not None:
            repeated = fwd.buffer("router input", self.matrix.inputs)
            ops.gather_columns(x, self.repeats, repeated)
        logits = fwd.buffer("router logits", self.matrix.outputs, torch.float32)
        ops.linear(repeated, self.matrix, logits)
        fwd.adapt(x, self.matrix, logits)
        if self.logit_cap:
            ops.soft_cap(logits, self.logit_cap)
        routing = Routing(fwd.buffer("choices", top_k, torch.int32), fwd.buffer("choice weights", top_k, torch.float32))
        ops.route(logits, self.rule, *routing)
        return routing


def load_router(
    experts: ExpertsConfig, loader: Loader, spec: MatrixSpec, prefix: str, names: ExpertNames, epsilon: float
) -> ExpertRouter:
    ops, module, count = loader.ops, prefix + spec.modules[0], experts.count
    terms = split_into_terms(loader.unrounded(f"{module}.weight", count, spec.inputs), ops.dtype)
    matrix = ops.new_matrix(count, len(terms) * spec.inputs)
    ops.fill_matrix(matrix, 0, torch.cat(terms, 1))
    if spec.bias:
        matrix = replace(matrix, bias=loader.unrounded(f"{module}.bias", count))
    loader.routers[matrix] = module
    has_choice_bias = experts.scoring == "sigmoid" and not experts.unbiased
    rule = Router(
        experts.top_k,
        experts.scoring,
        experts.normalize,
        experts.scale,
        expert_scales=loader.unrounded(prefix + names.expert_scales, count) if names.expert_scales else None,
        choice_bias=loader.unrounded(prefix + names.choice_bias, count) if has_choice_bias else None,
        groups=experts.groups,
        top_groups=experts.top_groups,
        epsilon=epsilon,
    )
    repeats = torch.arange(spec.inputs, dtype=torch.int32, device=ops.device).repeat(len(terms)) if terms[1:] else None
    return ExpertRouter(rule, experts.logit_cap, matrix, repeats)


def split_into_terms(weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Matrices of `dtype` whose sum is the float32 `weights`, since a back end has kernels for one float type only.

    Routers are usually stored in the model's own type, and then there is just one.
    """
    terms = [weights.to(dtype)]
    while len(terms) < MAX_TERMS and (term := (weights := weights - terms[-1]).to(dtype)).any():
        terms.append(term)
    return terms
