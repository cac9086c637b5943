#!/usr/bin/env bash
# Make Chromium available to the page's tests. Safe to repeat. Failing to get it is an error only under CI.
set -euo pipefail

from_debian() {
  command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || return
  apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium fonts-liberation
}

if ! { command -v chromium >/dev/null || from_debian; }; then
  echo "No chromium, so the page's tests can't run: put it on PATH" >&2
  [ -z "${CI:-}" ]
fi
