#!/usr/bin/env bash
# Build llama.cpp for this CPU into .venv-llama. The first run takes several minutes. Safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/.."
peer=.venv-llama
$peer/bin/python -c 'import llama_cpp' 2>/dev/null && exit

.venv/bin/python -m venv $peer
$peer/bin/pip install --quiet torch==2.13.0 gguf safetensors
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $peer/bin/pip install --quiet llama-cpp-python==0.3.36
