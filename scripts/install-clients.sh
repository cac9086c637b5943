#!/usr/bin/env bash
# Install the tools that tests/clients runs against the server, into .venv-clients. Safe to repeat.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
venv=$root/.venv-clients
. "$root/scripts/borrowing-venv.sh"

install 'lm-eval[api]==0.4.13' accelerate guidellm==0.8.1 schemathesis==4.32.5 openai-agents==0.30.0 \
  langchain-openai==1.8.11
mark_installed
