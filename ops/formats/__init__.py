"""How a weight matrix is stored: one file a format, each with its layout and a reference decoding.

To add a format, describe it in a file here, and list it in the `formats` of each back end that has its kernels. For
the CPU, add its `name` to `Format` in `cpu/src/abi.h`, and its pack, embed and linear kernels to `cpu/src/formats.h`.
`asyncllm/config/quantization.py` says which formats `--quantization` may name.
"""
