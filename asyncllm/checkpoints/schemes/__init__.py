"""Quantized safetensors checkpoints: one file for each `quant_method`, with its settings and its tensors.

A module's tensors show whether it is quantized, so a config's lists of names and patterns are never matched. The config
only says which variants may occur, and each module must fit exactly one of them.

To add a method, write a function from its settings to a `Scheme`, and list it in `METHODS` in `config.py`.
"""
