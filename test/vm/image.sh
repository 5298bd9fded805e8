#!/usr/bin/env bash
# Builds a small Debian with systemd into the folder $1: root.img and vmlinuz.
set -euo pipefail

out=$1
rm -rf "$out.new"
mkdir -p "$out.new"

# The cloud kernel has NVMe and ext4 built in, so it needs no initrd. It is unpacked,
# not installed.
# shellcheck disable=SC2016 # mmdebstrap's shell expands $1 to the new root
mmdebstrap --variant=apt --architectures=amd64 \
	--include=systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,ca-certificates,procps \
	--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
	--customize-hook='chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash user' \
	--customize-hook='chroot "$1" sh -ec "
		mkdir /kernel /payload && cd /kernel
		apt-get download \$(apt-cache depends linux-image-cloud-amd64 | sed -n \"s/.*Depends: //p\")
		dpkg-deb --fsys-tarfile *.deb | tar -xO --wildcards ./boot/vmlinuz-\* >vmlinuz"' \
	--customize-hook="download /kernel/vmlinuz $(printf %q "$out.new/vmlinuz")" \
	--customize-hook='rm -r "$1/kernel"' \
	--customize-hook='echo vm >"$1/etc/hostname"; : >"$1/etc/resolv.conf"' \
	--format=ext2 bookworm "$out.new/root.img"
truncate --size=2G "$out.new/root.img"
resize2fs -f "$out.new/root.img"
mv "$out.new" "$out"
