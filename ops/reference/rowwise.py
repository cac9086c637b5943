"""The ops that treat each row alone: norms, activations and gathering."""

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import SILU, Activation, GateFunction


def add_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
) -> None:
    if x is not None:
        residual += x
    wide = residual.float()
    if bias is None:
        out.copy_(_rms_norm(wide, eps) * weight)
    else:
        out.copy_(_rms_norm(wide - wide.mean(-1, keepdim=True), eps) * weight + bias)


def head_norm(qkv: Tensor, weight: Tensor, eps: float, first_column: int = 0) -> None:
    heads = qkv.narrow(1, first_column, weight.numel()).unflatten(1, weight.shape)
    heads.copy_(_rms_norm(heads.float(), eps) * weight)


def activate(x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
    gate, up = x.float().tensor_split([out.shape[1]], -1)
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit) + activation.up_offset
    if activation.is_erf:
        activated = torch.nn.functional.gelu(gate)
    else:
        activated = gate * torch.sigmoid(activation.linear * gate + activation.cubic * gate**3)
    out.copy_(activated * up if up.shape[1] else activated)


def add_scale(x: Tensor | None, out: Tensor, scale: float) -> None:
    out.copy_((out.float() if x is None else out.float() + x) * scale)


def scale_by_position(batch: Batch, x: Tensor, scales: Tensor, columns: int) -> None:
    x[:, :columns] = x[:, :columns] * scales[batch.positions, None]


def gate(x: Tensor, gates: Tensor, function: GateFunction, columns: range | None = None) -> None:
    gates = gates if columns is None else gates[:, columns.start : columns.stop]
    runs = x.unflatten(1, (gates.shape[1], -1))
    runs.copy_(runs * getattr(torch.nn.functional, function)(gates.float())[..., None])


def gather_columns(x: Tensor, columns: Tensor, out: Tensor, first_column: int = 0) -> None:
    out.narrow(1, first_column, len(columns)).copy_(x[:, columns])


def soft_cap(logits: Tensor, cap: float) -> None:
    logits.copy_(cap * torch.tanh(logits / cap))


def keep_logit_rows(batch: Batch, x: Tensor, out: Tensor) -> None:
    out.copy_(x[batch.logit_rows])


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
