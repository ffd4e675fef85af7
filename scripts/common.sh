# What the development scripts share. They source it.
# shellcheck shell=bash

checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
# Outside the checkout, so that a fresh clone does not build the kernel again.
cache=${EMBERCELL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/embercell}
embercell=$(realpath -m "${CARGO_TARGET_DIR:-$checkout/target}")/release/embercell
# Debian keeps these off an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$cache"

say() {
  echo "==> $*" >&2
}

as_root() {
  if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo --preserve-env=http_proxy,https_proxy,no_proxy "$@"; fi
}

refresh_apt() {
  if [ -z "${apt_is_fresh:-}" ]; then
    as_root apt-get update -qq >&2
    apt_is_fresh=yes
  fi
}

need_packages() {
  local package missing=()
  for package in "$@"; do
    # shellcheck disable=SC2016 # dpkg fills this in.
    dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "Installing ${missing[*]}"
  refresh_apt
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# The tests start servers of their own, and never use the package's.
need_postgresql() {
  compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || need_packages postgresql
}

# Prints the path of a program, which it takes from PATH or else fetches. Usage: from_conda_forge PROGRAM PACKAGE VERSION
from_conda_forge() {
  if command -v "$1"; then return; fi
  if [ ! -x "$cache/$2/bin/$1" ]; then
    if ! command -v micromamba >/dev/null; then
      say "The tests need $1 $3 on PATH, or micromamba to fetch it with"
      return 1
    fi
    say "Fetching $2 $3 from conda-forge"
    micromamba create --quiet --yes --prefix "$cache/$2" --channel conda-forge "$2=$3" >&2
  fi
  echo "$cache/$2/bin/$1"
}

# Leaves the binary at $embercell.
build_embercell() {
  need_packages gcc libc6-dev
  local quiet=--quiet
  if [ ! -e "$embercell" ]; then
    say "Compiling embercell"
    quiet=
  fi
  (cd "$checkout" && cargo build --release --locked --package embercell $quiet >&2)
}

# Builds the test or benchmark that the arguments name, and prints its path. With the binary's package named too,
# the crates that both use keep their features, and are not built again.
build_test_program() {
  (cd "$checkout" && cargo test --release --locked --package embercell --package embercell-tests "$@" --no-run \
    --message-format json-render-diagnostics) | sed -n 's/.*"executable":"\([^"]*\/deps\/[^"]*\)".*/\1/p'
}

# Writes a config for this machine whose files stay in the cache, and prints its path.
# Its argument is the runtime of the untrusted tier.
host_config() {
  cat >"$cache/$1.toml" <<TOML
listen = "127.0.0.1:0"
state_dir = "$cache/state"
assets_dir = "$cache/assets"
# Where gVisor's own release cannot be had, setup takes the distribution's, which is over a year old.
allow_outdated_runtime = true
tiers.untrusted.runtime = "$1"
TOML
  echo "$cache/$1.toml"
}

# Runs a command as root with embercell on its PATH. The first argument is the runtime to configure.
with_embercell() {
  as_root env PATH="$(dirname "$embercell"):$PATH" EMBERCELL_CONFIG="$(host_config "$1")" "${@:2}"
}
