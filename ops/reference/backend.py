"""The back end that runs the reference ops, on any device that torch has."""

import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.formats.plain import PlainRows
from asyncllm.ops.operands import KVCache, KVLayout
from asyncllm.ops.pool import DevicePool
from asyncllm.ops.reference import experts, kv, lora, matrix, recurrent, rowwise, sampling


class ReferenceOps(Ops):
    """It is not exact, because torch chooses the order of its sums by the tensors' shapes."""

    name = "reference"
    exact = False

    embed = staticmethod(matrix.embed)
    linear = staticmethod(matrix.linear)
    fill_matrix = staticmethod(matrix.fill_matrix)
    fill_quantized = staticmethod(matrix.fill_quantized)
    add_norm = staticmethod(rowwise.add_norm)
    head_norm = staticmethod(rowwise.head_norm)
    activate = staticmethod(rowwise.activate)
    add_scale = staticmethod(rowwise.add_scale)
    scale_by_position = staticmethod(rowwise.scale_by_position)
    gate = staticmethod(rowwise.gate)
    gather_columns = staticmethod(rowwise.gather_columns)
    soft_cap = staticmethod(rowwise.soft_cap)
    keep_logit_rows = staticmethod(rowwise.keep_logit_rows)
    rope_write_kv = staticmethod(kv.rope_write_kv)
    attention = staticmethod(kv.attention)
    latent_attention = staticmethod(kv.latent_attention)
    rotate = staticmethod(kv.rotate)
    gather_kv = staticmethod(kv.gather_kv)
    scatter_kv = staticmethod(kv.scatter_kv)
    short_conv = staticmethod(recurrent.short_conv)
    gated_delta = staticmethod(recurrent.gated_delta)
    gather_pages = staticmethod(recurrent.gather_pages)
    scatter_pages = staticmethod(recurrent.scatter_pages)
    route = staticmethod(experts.route)
    grouped_linear = staticmethod(experts.grouped_linear)
    add_choices = staticmethod(experts.add_choices)
    choice_slots = staticmethod(experts.choice_slots)
    lora_shrink = staticmethod(lora.lora_shrink)
    lora_lookup = staticmethod(lora.lora_lookup)
    lora_expand = staticmethod(lora.lora_expand)
    log_softmax = staticmethod(sampling.log_softmax)
    sample = staticmethod(sampling.sample)

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.activation_dtype = torch.float32 if self.device.type == "cpu" else dtype
        self.formats = [PlainRows(self.activation_dtype)]
        self.pool = DevicePool(lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device))
        self.host_pool = DevicePool()

    def allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        return KVCache(self.allocate(layout.dtype, *layout.chunk_shape(blocks * layout.block_size)), layout, blocks)
