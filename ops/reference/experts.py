"""The ops of a mixture of experts: choosing them, multiplying by the chosen ones, and adding their results."""

import math

import torch
from torch import Tensor

from asyncllm.ops.batch import NO_SLOT
from asyncllm.ops.operands import MatrixStack, Router
from asyncllm.ops.reference.matrix import linear


def route(logits: Tensor, router: Router, choices: Tensor, weights: Tensor) -> None:
    if router.scoring == "softmax":
        scores, merits = logits.softmax(-1), logits
    else:
        scores = logits.sigmoid()
        merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.groups:
        by_group = merits.unflatten(1, (router.groups, -1))
        left_out = _best_first(by_group.topk(2).values.sum(-1))[:, router.top_groups :, None]
        merits = by_group.scatter(1, left_out.expand(-1, -1, by_group.shape[2]), -math.inf).flatten(1)
    chosen = _best_first(merits)[:, : router.top_k]
    shares = scores.gather(1, chosen)
    if router.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + router.epsilon)
    choices.copy_(chosen)
    weights.copy_(shares * router.scale * (1 if router.expert_scales is None else router.expert_scales[chosen]))


def grouped_linear(x: Tensor, stack: MatrixStack, choices: Tensor | None, out: Tensor, first_column: int = 0) -> None:
    rows = torch.arange(len(out), device=out.device)
    chosen = rows % len(stack) if choices is None else choices.flatten()
    for index in chosen.unique().tolist():
        own = rows[chosen == index]
        product = out.new_empty(len(own), stack.outputs)
        linear(x[own // (len(out) // len(x))], stack[index], product)
        out[own, first_column : first_column + stack.outputs] = product


def add_choices(x: Tensor, weights: Tensor, add: bool, out: Tensor) -> None:
    total = (x.float().unflatten(0, weights.shape) * weights[..., None]).sum(1)
    out.copy_(total + out if add else total)


def choice_slots(slots: Tensor, choices: Tensor | None, matrices: int, out: Tensor) -> None:
    chosen = torch.arange(matrices, device=out.device) if choices is None else choices
    out.copy_(torch.where(slots[:, None] < 0, NO_SLOT, slots[:, None] * matrices + chosen))


def _best_first(merits: Tensor) -> Tensor:
    """`topk` would break ties in no stated order."""
    return merits.argsort(dim=-1, descending=True, stable=True)
