#!/usr/bin/env bash
# Unpacks the distribution's newest runsc into WORK_DIR/package, without installing it or changing apt's sources.
# Usage: fetch-runsc.sh WORK_DIR
set -euo pipefail
cd "$1"
apt=(apt-get -o APT::Sandbox::User=root)

# Debian 12's own is from 2022. Its backports, on the same mirror, have one that works.
# shellcheck disable=SC2016 # apt fills this in.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Identifier: Packages' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
if [ -n "$mirror" ]; then
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" >backports.list
  mkdir -p lists/partial cache
  apt+=(-o "Dir::Etc::SourceList=$PWD/backports.list" -o Dir::Etc::SourceParts=/dev/null)
  apt+=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o Dir::State::Status=/dev/null)
  "${apt[@]}" update
fi
"${apt[@]}" download runsc
dpkg-deb --extract runsc_*.deb package
