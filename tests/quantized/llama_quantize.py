"""llama.cpp's quantizer, as a program for .venv-llama. Each three arguments are a source, a target and a recipe."""

import ctypes
import sys

import llama_cpp as llama

for source, target, recipe in zip(*[iter(sys.argv[1:])] * 3, strict=True):
    params = llama.llama_model_quantize_default_params()
    params.ftype = llama.LLAMA_FTYPE_ALL_F32 if recipe == "F32" else getattr(llama, f"LLAMA_FTYPE_MOSTLY_{recipe}")
    params.allow_requantize = True
    if llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)):
        sys.exit(f"llama.cpp can't make {recipe} of {source}")
