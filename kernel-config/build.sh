#!/usr/bin/env bash
# Builds the guest kernel.
# Usage: build.sh SOURCE_TARBALL FRAGMENT WORK_DIR OUTPUT
set -euo pipefail
tarball=$(realpath "$1") fragment=$(realpath "$2") work=$3 output=$(realpath -m "$4")

echo "unpacking $(basename "$tarball")"
mkdir -p "$work/linux"
cd "$work/linux"
tar --extract --file "$tarball" --strip-components=1 --no-same-owner

echo "configuring"
cp "$fragment" guest.config
make --silent allnoconfig KCONFIG_ALLCONFIG=guest.config

# Kconfig drops an option whose dependencies are unmet, and says nothing.
lost=$(
  grep '^CONFIG_' "$fragment" | grep --invert-match --line-regexp --fixed-strings --file=.config || true
  sed -n 's/^# \(CONFIG_[A-Z0-9_]*\) is not set$/\1=y/p' "$fragment" |
    grep --line-regexp --fixed-strings --file=.config | sed 's/=y$/ (must be off)/' || true
)
if [ -n "$lost" ]; then
  printf 'this kernel source does not honour:\n%s\n' "$lost" >&2
  exit 1
fi

# Fixed stamps keep the builder's name and host out of every guest's /proc/version.
KBUILD_BUILD_USER=embercell KBUILD_BUILD_HOST=embercell make --jobs="$(nproc)" vmlinux
strip --strip-debug -o "$output" vmlinux
