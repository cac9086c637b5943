"""The C API. `include/asyncllm.h` declares it, `src/` starts Python, and `bridge.py` does the work."""
