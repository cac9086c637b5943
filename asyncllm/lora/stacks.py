"""The weights of the adapters in the device's slots, and the ops that apply them in a step."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from asyncllm.lora.places import Place, Places
from asyncllm.lora.room import check_room, choose_places
from asyncllm.lora.tables import Tables
from asyncllm.lora.targets import AdapterWeights, Targets
from asyncllm.models.decoder import Decoder
from asyncllm.models.layers.forward_pass import Product
from asyncllm.models.loader import Loader
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import AdapterStack, FusedStack


class AdapterStacks:
    """No tensor here is ever reallocated, so recordings and graphs stay valid whatever the slots come to hold."""

    def __init__(
        self, model: Decoder, loader: Loader, slots: int, max_rank: int, rows: int, only: Collection[str] | None = None
    ) -> None:
        """`loader` is the one that has loaded `model`. `only` is the setting `lora_target_modules`."""
        config, family, places = model.config, model.config.family, Places(model, loader)
        self._ops = ops = model.ops
        chosen = choose_places(places.all, only)
        self.nbytes = check_room(ops, chosen, slots, max_rank)
        self.targets = Targets(
            places.modules,
            places.experts,
            without_slots={place.module for place in places.all} - {place.module for place in chosen},
            max_rank=max_rank,
            dtype=ops.dtype,
            source=loader.source,
            embedding=family.names.embedding,
            unused_modules=config.unused_modules,
            transposed=family.transposed,
            on_cpu=ops.device.type == "cpu" and ops.name != "cuda",
        )
        self.tables = Tables(model)
        self._stacks: dict[Product | None, list[tuple[Place, AdapterStack]]] = defaultdict(list)
        for place in chosen:
            stack = ops.new_adapters(slots * place.matrices, max_rank, place.inputs, place.outputs)
            self._stacks[place.product].append((place, stack))

        top_k = config.experts.top_k if config.experts else 1
        choices = max(top_k, config.heads if config.latent else 1)  # the most that a row has in a grouped product
        self._low_rank = torch.empty(rows * choices, stack.max_rank, dtype=torch.float32, device=ops.device)
        self._choice_slots = torch.empty(rows * choices, dtype=torch.int32, device=ops.device)
        self._repeats = torch.arange(config.hidden_size, dtype=torch.int32, device=ops.device).repeat(top_k)
        width = len(self._repeats) if config.experts else 0
        self._repeated = torch.empty(rows, width, dtype=ops.activation_dtype, device=ops.device)

    def fill(self, slot: int, weights: AdapterWeights) -> None:
        """Call it on the thread that runs steps, so that it can't overtake a step that still reads the slot."""
        for stacks in self._stacks.values():
            for place, stack in stacks:
                pair = weights.pairs.get(place.key)
                self._ops.fill_adapters(stack, slot * place.matrices, place.matrices, pair and place.own_pairs(pair))
        self.tables.fill(slot, weights.tables)

    def add_to_embedding(self, ops: Kernels, batch: Batch, out: Tensor) -> None:
        low_rank = self._low_rank[: len(out)]
        for _, stack in self._stacks.get(None, ()):
            ops.lora_lookup(batch, stack, low_rank)
            ops.lora_expand(low_rank, stack, batch.adapter_slots, offset=0, add=True, out=out)

    def add_to_linear(
        self, ops: Kernels, x: Tensor, product: Product, slots: Tensor, out: Tensor, first_column: int = 0
    ) -> None:
        low_rank = self._low_rank[: len(out)]
        for place, stack in self._stacks.get(product, ()):
            ops.lora_shrink(x, stack, slots, scale=1, out=low_rank)
            ops.lora_expand(low_rank, stack, slots, offset=first_column + place.first_column, add=True, out=out)

    def add_to_grouped(
        self,
        ops: Kernels,
        x: Tensor,
        stack: FusedStack,
        slots: Tensor,
        choices: Tensor | None,
        out: Tensor,
        first_column: int,
    ) -> None:
        """Each choice is treated as a row of its own, whose slot stands for both its adapter and its matrix."""
        if stack not in self._stacks:
            return
        rows, choice_slots = len(slots), self._choice_slots[: len(out)]
        ops.choice_slots(slots, choices, len(stack.segments[0]), choice_slots.view(rows, -1))
        if len(x) < len(out):
            ops.gather_columns(x, self._repeats, self._repeated[:rows])
            x = self._repeated[:rows].view(len(out), -1)
        self.add_to_linear(ops.over_choices(len(out) // rows), x, stack, choice_slots, out, first_column)
