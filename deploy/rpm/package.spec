# Both RPMs. deploy/package lays out the files, and defines the macros that differ.

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: %{package_name}
Version: %{package_version}
Release: %{revision}
Summary: %{package_summary}
# rpm requires the field. This is SPDX's word for making no statement.
License: NOASSERTION
Packager: %{maintainer}
%if "%{package_name}" == "leasehand"
Requires(post): /usr/sbin/useradd
%endif

%description
%(sed -n -e 's/^ \.$//p' -e 's/^ //p' '%{control}')

%install
cp -a '%{tree}/.' '%{buildroot}'

%files -f %{tree}.files

# Enables nothing, since a service needs its settings first. One that is running moves to the new binary.
%post
%if "%{package_name}" == "leasehand"
for account in leasehand:/var/lib/leasehand leasehand-ui:/nonexistent; do
  user=${account%%:*}
  getent group "$user" >/dev/null || groupadd --system "$user"
  getent passwd "$user" >/dev/null || useradd --system --gid "$user" --home-dir "${account#*:}" --shell /sbin/nologin "$user"
done
[ -e /var/lib/leasehand ] || install -d -m 0700 -o leasehand -g leasehand /var/lib/leasehand
%endif
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  systemctl try-restart %{units} || true
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
  systemctl --quiet disable --now %{units} || true
fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
fi
