#!/usr/bin/env bash
# Make promtool available to the tests. Safe to repeat.
# If it is not on PATH, it is installed into .venv-promtool. Failing to get it is an error only under CI.
set -euo pipefail
home=$(cd "$(dirname "$0")/.." && pwd)/.venv-promtool

have() { command -v promtool >/dev/null || "$home/bin/promtool" --version >/dev/null 2>&1; }

from_debian() (
  command -v apt-get >/dev/null || exit
  [ "$(id -u)" != 0 ] || apt-get update -qq
  # The package is only unpacked, because installing it would start a service.
  # Newer Debian releases have promtool in a package of its own, and older ones have it in prometheus.
  mkdir -p "$home/bin" && cd "$home" || exit
  apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus || exit
  dpkg-deb --fsys-tarfile ./*.deb | tar -x --directory bin --strip-components 3 ./usr/bin/promtool && rm ./*.deb
)

if ! { have || from_debian; }; then
  echo "No promtool, so its tests can't run: put it on PATH" >&2
  [ -z "${CI:-}" ]
fi
