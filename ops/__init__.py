"""Kernels behind one interface, the memory they work in, and the recording of a model step."""
