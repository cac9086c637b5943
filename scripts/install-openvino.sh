#!/usr/bin/env bash
# Install OpenVINO GenAI and its exporter into .venv-openvino, for the CPU benchmark. Does nothing if they are there.
# They use the torch of .venv, but get their own versions of the other packages.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
venv=$root/.venv-openvino
. "$root/scripts/borrowing-venv.sh"

# The exporter declares torchvision, which would bring another torch, and is only for models that read images.
install openvino-genai==2026.4.1.0 nncf==3.4.0 optimum==2.3.1 'transformers<5.16' 'huggingface_hub<2' requests
install --no-deps optimum-intel==2.4.0
# Without this package, OpenVINO and its tools can send no usage reports.
"$venv/bin/python" -m pip uninstall --quiet --yes openvino-telemetry
mark_installed
