#!/usr/bin/env bash
# Install the real LMCache server into .venv-lmcache, for the tests. Does nothing if it is there already.
# It borrows torch from $PYTHON (.venv's by default), and pins its other packages apart from that one's.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
venv=$root/.venv-lmcache

borrowed=$("$python" -c 'import importlib.util as u, pathlib as p; print(p.Path(u.find_spec("torch").origin).parents[1])')
stamp="$(cksum <"$0") $borrowed"
if [ "$(cat "$venv/installed" 2>/dev/null)" = "$stamp" ] && [ -x "$venv/bin/python" ]; then exit 0; fi

"$python" -m venv --clear --without-pip "$venv"
# pip, too, comes from the borrowed folder. It never removes a package from outside the venv that it runs in.
echo "$borrowed" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile "$@"; }

install numba 'numpy<=2.2.6' sortedcontainers psutil prometheus_client pyyaml msgspec pyzmq requests py-cpuinfo \
  cachetools aiohttp
# LMCache declares CUDA packages that its server doesn't need. 0.5.6 is the last release with the lm:// server.
install --no-deps lmcache==0.5.6
echo "$stamp" >"$venv/installed"
