#!/usr/bin/env bash
# Install the programs that write quantized safetensors into .venv-quantizers. Does nothing if they are there already.
# They use the torch and transformers of .venv, but get their own versions of the other packages.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
venv=$root/.venv-quantizers
. "$root/scripts/borrowing-venv.sh"

install compressed-tensors==0.21.0 auto-round==0.16.1 nvidia-modelopt==0.49.0
mark_installed
