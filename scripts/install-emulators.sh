#!/usr/bin/env bash
# Install the emulators and the cross compiler that `make emulate` needs, from Debian, as root. Safe to repeat.
set -euo pipefail
packages=(bochs bochs-term bochsbios vgabios qemu-user g++-aarch64-linux-gnu)

installed=$(dpkg-query --status "${packages[@]}" 2>/dev/null | grep -cx 'Status: install ok installed' || true)
if [ "$installed" != "${#packages[@]}" ]; then
  apt-get update -qq
  apt-get install -qq --yes --no-install-recommends "${packages[@]}"
fi
