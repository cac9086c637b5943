"""The weights of the adapters in the device's slots, and the ops that apply them in a step."""

from itertools import accumulate

import torch
from torch import Tensor

from asyncllm.lora.tables import Tables
from asyncllm.lora.targets import HEAD, AdapterWeights, Target, Targets, short_name
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import AdapterStack, FusedMatrix


class AdapterStacks:
    """No tensor here is ever reallocated, so recordings and graphs stay valid whatever the slots come to hold."""

    def __init__(self, model: Decoder, loader: Loader, slots: int, max_rank: int, rows: int) -> None:
        """`loader` is the one that has loaded `model`, and so knows the checkpoint's names for its matrices."""
        config = model.config
        self._ops = ops = model.ops
        # A GPU gives all the memory that is left to the KV pool, so it has none for a table that comes later.
        takes_tables = ops.device.type == "cpu" and ops.name != "cuda"
        family = config.family
        self.targets = Targets(
            {}, max_rank, ops.dtype, loader.source, family.names.embedding, family.image_modules, takes_tables
        )
        self.tables = Tables(model)
        self._stacks: dict[str, AdapterStack] = {}
        # For each module in a matrix: its stack, and its first column in the matrix's output.
        self._fused_stacks: dict[FusedMatrix, list[tuple[AdapterStack, int]]] = {}

        def add(name: str, target: Target) -> AdapterStack:
            self.targets.modules[name] = target
            self._stacks[name] = ops.new_adapters(slots, max_rank, target.inputs, target.outputs)
            return self._stacks[name]

        for matrix in (*model.matrices, model.head):
            modules = loader.modules[matrix]
            first_columns = accumulate(modules.values(), initial=0)
            self._fused_stacks[matrix] = [
                (add(HEAD if matrix is model.head else short_name(name), Target(matrix.inputs, width, name)), first)
                for (name, width), first in zip(modules.items(), first_columns, strict=False)
            ]
        (stored_as,) = loader.modules[model.embedding]
        embedding = Target(
            config.vocab_size, config.hidden_size, stored_as, is_embedding=True, scale=config.embedding_scale
        )
        self._embedding = add(family.names.embedding, embedding)
        self._low_rank = torch.zeros(rows, self._embedding.max_rank, dtype=torch.float32, device=ops.device)

    def fill(self, slot: int, weights: AdapterWeights) -> None:
        """Call it on the thread that runs steps, so that it can't overtake a step that still reads the slot."""
        for name, stack in self._stacks.items():
            self._ops.fill_adapter(stack, slot, weights.pairs.get(name))
        self.tables.fill(slot, weights.tables)

    def add_to_embedding(self, ops: Kernels, batch: Batch, out: Tensor) -> None:
        low_rank = self._low_rank[: len(out)]
        ops.lora_lookup(batch, self._embedding, low_rank)
        ops.lora_expand(low_rank, self._embedding, batch.adapter_slots, offset=0, add=True, out=out)

    def add_to_linear(self, ops: Kernels, x: Tensor, matrix: FusedMatrix, slots: Tensor, out: Tensor) -> None:
        low_rank = self._low_rank[: len(out)]
        for stack, first_column in self._fused_stacks[matrix]:
            ops.lora_shrink(x, stack, slots, scale=1, out=low_rank)
            ops.lora_expand(low_rank, stack, slots, offset=first_column, add=True, out=out)
