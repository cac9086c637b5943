"""Random matrices in the encodings that real files have."""

from dataclasses import replace

import torch

from asyncllm.ops.selftest.encodings import ENCODINGS, random_rows

__all__ = ["ENCODINGS", "quantized_matrix", "random_rows"]


def quantized_matrix(ops, encoding, seed, outputs, inputs, bias=False, shuffled=False):
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(inputs, generator=generator) if shuffled else None
    made = ops.new_quantized(outputs, inputs, encoding, order)
    ops.fill_quantized(made, 0, random_rows(encoding, seed, outputs, inputs))
    return replace(made, bias=torch.randn(outputs, generator=generator).to(ops.device)) if bias else made
