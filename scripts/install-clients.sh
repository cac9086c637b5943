#!/usr/bin/env bash
# Install the tools that tests/clients runs against the server, into .venv-clients. Safe to repeat.
# They use the torch and transformers of .venv, because pip would otherwise download a CUDA build of torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/.venv-clients
packages=('lm-eval[api]==0.4.13' 'accelerate' 'guidellm==0.8.1' 'schemathesis==4.32.5'
  'openai-agents==0.30.0' 'langchain-openai==1.8.11')

[ "$(cat "$home/installed" 2>/dev/null)" = "${packages[*]}" ] && exit
libraries() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$root/.venv/bin/python" -m venv --clear "$home"
libraries "$root/.venv" > "$(libraries "$home")/borrowed.pth"
"$home/bin/pip" install --quiet --no-compile "${packages[@]}"
echo "${packages[*]}" > "$home/installed"
