#!/bin/sh
# Installs a package of the agent, of whichever kind its first bytes say. Each kind restarts the service.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work" "$1"' EXIT

case $(od -An -N2 -tx1 "$1" | tr -d ' ') in
  213c) dpkg --force-confold --install "$1" ;;
  edab) rpm --upgrade --replacepkgs "$1" ;;
  1f8b)
    tar -xzf "$1" -C "$work" --strip-components 1
    sh "$work/install"
    ;;
  *) echo "the package is no .deb, .rpm or .tar.gz" >&2 && exit 1 ;;
esac
