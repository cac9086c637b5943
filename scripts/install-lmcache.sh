#!/usr/bin/env bash
# Install LMCache's real servers into .venv-lmcache. Does nothing if they are there already.
# They use the torch of $PYTHON (by default, .venv's), but get their own versions of the other packages.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
venv=$root/.venv-lmcache

borrowed=$("$python" -c 'import importlib.util as u, pathlib as p; print(p.Path(u.find_spec("torch").origin).parents[1])')
stamp="$(cksum <"$0") $borrowed"
if [ "$(cat "$venv/installed" 2>/dev/null)" = "$stamp" ] && [ -x "$venv/bin/python" ]; then exit 0; fi

echo "Installing LMCache into $venv" >&2
"$python" -m venv --clear --without-pip "$venv"
# pip also comes from $PYTHON's packages. That is safe, because pip removes nothing outside the venv that it runs in.
echo "$borrowed" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile "$@"; }

install numba 'numpy<=2.2.6' sortedcontainers psutil prometheus_client pyyaml msgspec pyzmq requests py-cpuinfo \
  cachetools aiohttp aiofile aiofiles cryptography blake3 fastapi uvicorn httpx 'opentelemetry-api<=1.40.0' \
  opentelemetry-sdk 'opentelemetry-exporter-prometheus<=0.61b0'
# LMCache declares CUDA packages that its servers don't need. 0.5.6 is the last release with the lm:// server.
for version in 0.5.6 0.5.7.post1; do
  install --no-deps --target "$venv/$version" "lmcache==$version"
done
echo "$stamp" >"$venv/installed"
