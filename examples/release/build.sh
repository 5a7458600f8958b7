#!/bin/sh
# A stand-in for a build. Its product has a health check, which fails on a host that has a file `broken`.
set -eu
mkdir -p "$DIR/dist"
echo "$VERSION" >"$DIR/dist/version"
cat >"$DIR/dist/health" <<'END'
#!/bin/sh
if [ -e "$1/broken" ]; then
  echo "the service does not answer" >&2
  exit 1
fi
END
chmod +x "$DIR/dist/health"
echo "built $VERSION"
