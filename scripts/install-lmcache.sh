#!/usr/bin/env bash
# Install LMCache's real servers into .venv-lmcache. Does nothing if they are there already.
# They use the torch of $PYTHON (by default, .venv's), but get their own versions of the other packages.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
venv=$root/.venv-lmcache
. "$root/scripts/borrowing-venv.sh"

install numba 'numpy<=2.2.6' sortedcontainers psutil prometheus_client pyyaml msgspec pyzmq requests py-cpuinfo \
  cachetools aiohttp aiofile aiofiles cryptography blake3 fastapi uvicorn httpx 'opentelemetry-api<=1.40.0' \
  opentelemetry-sdk 'opentelemetry-exporter-prometheus<=0.61b0'
# LMCache declares CUDA packages that its servers don't need. 0.5.6 is the last release with the lm:// server.
for version in 0.5.6 0.5.7.post1; do
  install --no-deps --target "$venv/$version" "lmcache==$version"
done
mark_installed
