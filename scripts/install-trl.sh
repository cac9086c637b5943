#!/usr/bin/env bash
# Fetch the real chat templates that the trl package ships, into .venv-trl. None of its code is run. Safe to repeat.
# Failing to fetch them is an error only under CI.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/.venv-trl
package=trl==1.20.0

[ "$(cat "$home/installed" 2>/dev/null)" = "$package" ] && exit
rm -rf "$home"
if "$root/.venv/bin/pip" install --quiet --no-deps --no-compile --target "$home" "$package"; then
  echo "$package" > "$home/installed"
else
  echo "No $package, so the tests over its chat templates can't run" >&2
  [ -z "${CI:-}" ]
fi
