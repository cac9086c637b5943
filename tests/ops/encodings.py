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


def eight_bit_activations(ops, seed, rows, matrix):
    """Rounding them to 8 bits loses nothing, since every group of the matrix's columns meets the largest value."""
    x = torch.randint(-127, 128, (rows, matrix.inputs), generator=torch.Generator().manual_seed(seed))
    x[:, ::16] = 127
    x = (x / 64).to(ops.device, ops.activation_dtype)
    return x if matrix.input_order is None else x[:, matrix.input_order.argsort()]
