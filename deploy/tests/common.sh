# shellcheck shell=bash
# What the tests of deploy/ share. Each takes the directory that deploy/test prepared.

# shellcheck disable=SC2034
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
trap 'echo "FAILED at ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR
trap 'exit 130' INT TERM

step() {
  printf '%4ds  %s\n' "$SECONDS" "$1"
}

fail() {
  echo "FAILED at line ${BASH_LINENO[-2]}: $1" >&2
  exit 1
}

same() {
  [ "$1" = "$2" ] || fail "expected '$2', but got '$1'"
}

has() {
  [[ $1 = *"$2"* ]] || fail "expected '$2' in '$1'"
}

# Arguments: an exit code, and a command that must end with it.
exits() {
  local code=0
  "${@:2}" || code=$?
  [ "$code" = "$1" ] || fail "expected exit code $1, but got $code from: ${*:2}"
}

# The limit only decides how soon a failing test says so.
eventually() {
  local limit=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $limit ] || { "$@" || fail "gave up waiting for: $*"; }
    sleep 0.3
  done
}

# Arguments: a jq condition, and the arguments of the caller's `cli`, whose JSON must meet it.
shows() {
  local json
  json=$(cli "${@:2}" --json) || return
  [ "$(jq "$1" <<<"$json")" = true ] || { echo "not true: $1, of $json" >&2 && return 1; }
}

# An issuer at a loopback port where nothing listens. A dashboard warns of that once the cluster has told it the address.
provider=127.0.0.1:9
issuer="{name: corp, url: 'http://$provider', client_id: leasehand, grants: [{claims: {groups: sre}, role: viewer}]}"
# Shell lines that make ui.pem and ui.key in the current directory, and that print the dashboard's first page there.
make_certificate='openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost \
  -keyout ui.key -out ui.pem 2>/dev/null'
get_page='printf "GET / HTTP/1.1\r\nHost: localhost:7480\r\nConnection: close\r\n\r\n" |
  openssl s_client -quiet -verify_return_error -CAfile ui.pem -connect 127.0.0.1:7480 2>/dev/null'
