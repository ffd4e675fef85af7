#!/usr/bin/env bash
# Unpacks the distribution's newest runsc into WORK_DIR/package, without installing it or changing apt's sources.
# Usage: fetch-runsc.sh WORK_DIR
set -euo pipefail
# shellcheck source=images/apt-sources.sh
source "$(dirname "$0")/images/apt-sources.sh"
cd "$1"

package=runsc
write_own_sources "$PWD/apt/sources"
# Debian 12's own is from 2022. Its backports, on the same mirror, have one that works.
if [ "$(own_codename)" = bookworm ]; then
  entry=$(own_suites bookworm | awk -F '\t' '$2 !~ /-/ { print $1 }' | sed -n 1p)
  copy_entry "$entry" deb bookworm-backports "$PWD/apt/sources/backports"
  package=runsc/bookworm-backports
fi
apt_in "$PWD/apt" apt-get update
apt_in "$PWD/apt" apt-get download "$package"
dpkg-deb --extract runsc_*.deb package
