#!/bin/sh
# Enrols this host in a Leasehand cluster. Run it as root. It holds a join token, so keep it private.
(
set -eu
controllers='' token='' url='' kind='' sha256=''
[ "$(id -u)" = 0 ] || { echo "run this as root" >&2; exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [ -n "$url" ]; then
  package=$work/agent$kind
  curl --fail --silent --show-error --location --globoff --proto-redir =https --retry 5 --retry-connrefused \
    --connect-timeout 30 --output "$package" "$url"
  if [ -n "$sha256" ] && [ "$(sha256sum <"$package" | cut -c 1-64)" != "$sha256" ]; then
    echo "the package does not have the digest $sha256" >&2
    exit 1
  fi
  case $kind in
    .deb) DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 -o Dpkg::Options::=--force-confold \
      install --yes "$package" ;;
    .rpm) rpm --upgrade --replacepkgs "$package" ;;
    *) tar -xzf "$package" -C "$work" --strip-components 1; sh "$work/install" ;;
  esac </dev/null
fi
settings=/etc/leasehand/agent.toml
[ -e $settings ] || { echo "leasehand-agent is not installed; make these lines with --package" >&2; exit 1; }
umask 077
{
  printf '%s\ntoken = "%s"\n' "$controllers" "$token"
  sed -e '/^ *controller *= *\[[^]]*$/,/^[^"#]*\("[^"]*"[^"#]*\)*]/d' -e '/^ *controller *=/d' -e '/^ *token *=/d' $settings
} >$settings.new
mv $settings.new $settings
systemctl --quiet enable leasehand-agent
systemctl restart --no-block leasehand-agent
)
