#!/usr/bin/env bash
# Builds llama.cpp for this CPU into .venv-llama (several minutes, once), with the model as F16 GGUF.
set -euo pipefail
cd "$(dirname "$0")/../.."
peer=.venv-llama
[ -e $peer/model-f16.gguf ] && exit

.venv/bin/python -m venv $peer
$peer/bin/pip install --quiet torch==2.13.0 gguf safetensors huggingface_hub
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $peer/bin/pip install --quiet llama-cpp-python==0.3.36
$peer/bin/python tests/bench/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct $peer/partial.gguf F16
mv $peer/partial.gguf $peer/model-f16.gguf
