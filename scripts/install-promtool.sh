#!/usr/bin/env bash
# Make promtool available to the tests. Safe to repeat.
# One on PATH is used as it is; any other goes into .venv-promtool. Finding none is an error only under CI.
set -euo pipefail
home=$(cd "$(dirname "$0")/.." && pwd)/.venv-promtool

have() { command -v promtool >/dev/null || "$home/bin/promtool" --version >/dev/null 2>&1; }

from_debian() (
  command -v apt-get >/dev/null || exit
  [ "$(id -u)" != 0 ] || apt-get update -qq
  # Unpacked and not installed, which would start a service. Later releases have promtool in a package of its own.
  mkdir -p "$home/bin" && cd "$home" || exit
  apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus || exit
  dpkg-deb --fsys-tarfile ./*.deb | tar -x --directory bin --strip-components 3 ./usr/bin/promtool && rm ./*.deb
)

if ! { have || from_debian; }; then
  echo "No promtool, so its tests can't run: put it on PATH" >&2
  [ -z "${CI:-}" ]
fi
