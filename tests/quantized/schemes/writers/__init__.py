"""Runs other people's quantizers, in .venv-quantizers, and imports nothing of ours.

Each `write` turns a float model into a quantized checkpoint, and returns that package's own decoding of each module.
"""
