"""The LoRA ops, in which each row uses the adapter in its own slot."""

from collections.abc import Iterator

from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.operands import AdapterStack
from asyncllm.ops.reference.matrix import token_ids


def lora_shrink(x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
    for rows, a, _ in _adapters(stack, slots):
        out[rows, : len(a)] = scale * (x[rows].float() @ a.float().T)


def lora_lookup(batch: Batch, stack: AdapterStack, out: Tensor) -> None:
    for rows, a, _ in _adapters(stack, batch.adapter_slots):
        out[rows, : len(a)] = a.T[token_ids(batch)[rows]].float()


def lora_expand(x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
    columns = out[:, offset : offset + stack.outputs]
    for rows, a, b in _adapters(stack, slots):
        delta = x[rows, : len(a)] @ b[: columns.shape[1]].float().T
        columns[rows] = (columns[rows] + delta if add else delta).to(out.dtype)


def _adapters(stack: AdapterStack, slots: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each slot that is not empty, yields a mask of the rows that use it, and its A and B."""
    for slot, rank in enumerate(stack.ranks.tolist()):
        if rank:
            a, b = stack.a[slot, : rank * stack.inputs], stack.b[slot, : stack.outputs * rank]
            yield slots == slot, a.view(rank, -1), b.view(-1, rank)
