#!/bin/sh
# activate.sh DIR VERSION: points DIR/current at a release, or with no version removes it. Reports the one before.
set -eu
cd "$1"
previous=$(readlink current || true)
previous=${previous#releases/}
echo "previous=$previous" >>"$LEASEHAND_OUTPUT"
if [ "$previous" = "$2" ]; then
  echo changed=false >>"$LEASEHAND_OUTPUT"
elif [ -z "$2" ]; then
  rm current
else
  ln -sfn "releases/$2" current
fi
echo "${previous:-nothing} -> ${2:-nothing}"
