#!/usr/bin/env bash
# Downloads the distribution's kernel source, without installing it.
# Usage: fetch.sh WORK_DIR OUTPUT_TARBALL
set -euo pipefail
output=$(realpath -m "$2")
cd "$1"

# The fragment is written for 6.12. Where the distribution has no such source, its newest serves.
packages=$(apt-cache pkgnames linux-source- | grep -E '^linux-source-[6-9][0-9.]+$' | sort --version-sort || true)
package=$(grep -E '^linux-source-6\.12(\.|$)' <<<"$packages" || tail -n 1 <<<"$packages")
if [ -z "$package" ]; then
  echo "apt offers no source of Linux 6 or later: pass a tarball with --kernel-source" >&2
  exit 1
fi

echo "downloading $package"
apt-get download -o APT::Sandbox::User=root "$package"
dpkg-deb --extract "$package"_*.deb package
mv "$(find package/usr/src -type f -name "$package.tar.*" -print -quit)" "$output"
rm -r package "$package"_*.deb
