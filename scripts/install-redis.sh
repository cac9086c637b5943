#!/usr/bin/env bash
# Make redis-server, and valkey-server if conda-forge is reachable, available to the tests. Safe to repeat.
# A server that is not on PATH is installed into .venv-redis. Failing to get Redis is an error only under CI.
set -euo pipefail
home=$(cd "$(dirname "$0")/.." && pwd)/.venv-redis

have() { command -v "$1" >/dev/null || "$home/$1/bin/$1" --version >/dev/null 2>&1; }

from_conda_forge() {
  command -v micromamba >/dev/null || return
  rm -rf "${home:?}/$1"
  micromamba create --quiet --yes --prefix "$home/$1" --override-channels --channel conda-forge "$1"
}

from_debian() {
  command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || return
  # The redis-server package would start a service. redis-check-rdb, from redis-tools, is the same binary, and acts as
  # the server when it is called by that name.
  apt-get update -qq && apt-get install -qq --yes --no-install-recommends redis-tools || return
  mkdir -p "$home/redis-server/bin"
  ln -sf "$(command -v redis-check-rdb)" "$home/redis-server/bin/redis-server"
}

have valkey-server || from_conda_forge valkey-server || echo "No valkey-server: only Redis will be tested" >&2
if ! { have redis-server || from_conda_forge redis-server || from_debian; }; then
  echo "No redis-server, so its tests can't run: put it or micromamba on PATH" >&2
  [ -z "${CI:-}" ]
fi
