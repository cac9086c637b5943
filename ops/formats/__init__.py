"""How a weight matrix is stored: one file a format, each with its layout and a reference decoding.

To add a format, describe it here, write its kernels (for the CPU, see `cpu/src/formats.h`), and list it in the
`formats` of each back end that has them.
"""
