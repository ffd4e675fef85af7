#!/usr/bin/env bash
# Installs a minimal copy of this machine's distribution into a folder, from this machine's apt sources.
# Usage: bootstrap.sh TARGET PACKAGE...
set -euo pipefail
target=$1
shift
packages=$(IFS=, && echo "$*")

# Only the files that lead to the distribution's own archive: a vendor's repository has no place here.
# shellcheck disable=SC2016 # apt fills these in.
mapfile -t sources < <(
  apt-get indextargets --format '$(ORIGIN) $(SOURCESENTRY)' 'Identifier: Packages' |
    sed -nE 's/^(Debian|Ubuntu) (.*):[0-9]+$/\2/p' | sort -u
)
if [ ${#sources[@]} -eq 0 ]; then
  echo "apt knows no Debian or Ubuntu archive: check its sources, then run apt-get update" >&2
  exit 1
fi

# mmdebstrap ignores this machine's apt settings, and the ones that reach the archive are needed.
settings=$(mktemp)
trap 'rm -f "$settings"' EXIT
apt-config dump | grep -E '^Acquire::(https?::|Check-|Retries)' >"$settings" || true

# In a mount namespace of its own, so that an interrupted run leaves no /dev or /proc under the target.
# shellcheck disable=SC1091
unshare --mount mmdebstrap --mode=root --variant=apt --include="$packages" --aptopt="$settings" \
  --dpkgopt='path-exclude=/usr/share/man/*' \
  --dpkgopt='path-exclude=/usr/share/info/*' \
  --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/doc/*' \
  --dpkgopt='path-include=/usr/share/doc/*/copyright' \
  "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$target" "${sources[@]}"

# These came from this machine, and may name its mirrors, proxies and passwords.
rm -f "$target"/etc/apt/sources.list "$target"/etc/apt/sources.list.d/* "$target"/etc/apt/apt.conf.d/99mmdebstrap
rm -f "$target"/etc/hostname "$target"/etc/resolv.conf
touch "$target"/etc/resolv.conf
