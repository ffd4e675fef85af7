#!/usr/bin/env bash
# Calls an API with a token that the sandbox never holds. An admin has stored the token, and bound it to the API's host:
#   embercell secrets create example --host api.example.com <token.txt
#
# Usage: call-api.sh SECRET URL
#   call-api.sh example https://api.example.com/v1/me
set -euo pipefail
secret=$1
url=${2:?give the name of a secret, and a URL}
host=${url#*://}
host=${host%%/*}

# The gateway puts the token in place of the placeholder, on the way to that host alone.
# shellcheck disable=SC2016 # The sandbox's shell expands these.
embercell run --no-stdin --timeout 60 --secret "TOKEN=$secret" --allow "$host" --env "URL=$url" -- sh -c '
  echo "The sandbox sees only $TOKEN" >&2
  curl --silent --show-error --fail --header "Authorization: Bearer $TOKEN" "$URL"'
