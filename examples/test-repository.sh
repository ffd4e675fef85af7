#!/usr/bin/env bash
# Runs the tests of a repository that you do not trust. Its code runs only once the network is gone.
#
# Usage: test-repository.sh URL COMMAND...
#   test-repository.sh https://git.example.com/acme/widget.git python3 -m unittest
set -euo pipefail
: "${2:?give the URL of a repository, and the command that tests it}"
url=$1
host=${url#*://}
host=${host%%/*}

sandbox=$(embercell sandboxes create --allow "$host" --ttl-seconds 900)
trap 'embercell sandboxes delete "$sandbox" >/dev/null' EXIT

embercell sandboxes exec "$sandbox" -- git clone --quiet --depth 1 -- "$url" repository </dev/null
# With no --allow, it can reach nothing from here on.
embercell sandboxes egress "$sandbox" >/dev/null
embercell sandboxes exec "$sandbox" --workdir repository --timeout 600 -- "${@:2}" </dev/null
