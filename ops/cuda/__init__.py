"""The CUDA back end: CUDA C++ for memory-bound kernels, Triton for tensor-core ones."""
