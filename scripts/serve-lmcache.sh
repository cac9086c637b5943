#!/usr/bin/env bash
# Run LMCache's ZeroMQ server on loopback with telemetry off, installing it first if need be.
# Arguments go to `lmcache server`, and override those below. It has both transfer modes, so it serves any engine,
# on this host or not, on a GPU or not. An empty TRANSFER_MODE leaves it in LMCache's default mode.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
release=$root/.venv-lmcache/${RELEASE:-0.5.7.post1}
port=${PORT:-5555}
mode=${TRANSFER_MODE-auto}

[ -x "$release/bin/lmcache" ] && [ -e "$root/.venv-lmcache/installed" ] || "$root/scripts/install-lmcache.sh"
echo "Starting LMCache. Use it with: asyncllm serve MODEL --kv-store lmcache://127.0.0.1:$port" >&2
export LMCACHE_TRACK_USAGE=false DO_NOT_TRACK=1 PYTHONPATH=$release
exec "$root/.venv-lmcache/bin/python" "$release/bin/lmcache" server --host 127.0.0.1 --port "$port" \
  --http-host 127.0.0.1 --http-port "${HTTP_PORT:-$((port + 1))}" --l1-size-gb "${SIZE_GB:-2}" \
  --eviction-policy LRU ${mode:+--supported-transfer-mode "$mode"} "$@"
