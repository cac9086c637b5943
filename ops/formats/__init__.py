"""How a weight matrix is stored. Each format has its layout and a reference decoding.

`plain.py` and `int8.py` are made from float weights. `packed.py` holds weights that are quantized already: read
`encoding.py` first, then `stored.py`, which is what a checkpoint's reader gives, and `repack.py`, which joins the two.
`scaled_kv.py` is the one format here that is not for weights: it holds the KV cache in 8 bits.

A new kind of file needs only a reader. To add a format, describe it in a file here, and list it in the `formats` of
each back end that has its kernels. For the CPU, add its `name` to `Format` in `cpu/src/abi.h`, and its pack, embed and
linear kernels to `cpu/src/formats.h`. `asyncllm/config/quantization.py` says which formats `--quantization` may name.
"""
