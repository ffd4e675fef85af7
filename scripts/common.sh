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

# Builds the target of the tests package that the arguments name, and prints its path.
build_test_program() {
  (cd "$checkout" && cargo test --release --locked --package embercell-tests "$@" --no-run \
    --message-format json-render-diagnostics) | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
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
