#!/usr/bin/env bash
# Install the programs that write quantized safetensors into .venv-quantizers. Does nothing if they are there already.
# They use the torch and transformers of .venv, but get their own versions of the other packages.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
venv=$root/.venv-quantizers

borrowed=$("$python" -c 'import sysconfig, os; print(os.path.realpath(sysconfig.get_path("purelib")))')
stamp="$(cksum <"$0") $borrowed"
if [ "$(cat "$venv/installed" 2>/dev/null)" = "$stamp" ] && [ -x "$venv/bin/python" ]; then exit 0; fi

echo "Installing compressed-tensors, auto-round and ModelOpt into $venv" >&2
"$python" -m venv --clear --without-pip "$venv"
echo "$borrowed" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
  compressed-tensors==0.21.0 auto-round==0.16.1 nvidia-modelopt==0.49.0
echo "$stamp" >"$venv/installed"
