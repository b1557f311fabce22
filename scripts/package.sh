#!/usr/bin/env bash
# Usage: PG_CONFIG=... package.sh
# Packs the plugin and the client that `make build` made, each as a tarball and as a .deb.
set -euo pipefail
source scripts/common.sh
umask 022

major=$(major_of "$PG_CONFIG")
out=$target_dir/package
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out"

# Usage: pack NAME PROGRAM MORE_DEPENDENCIES DESCRIPTION
pack() {
  local root=$stage/$1 architecture libraries
  install -D -m 644 LICENSE "$root/usr/share/doc/$1/copyright"
  strip --strip-unneeded "$root$2"
  (cd "$root" && find . -type f | sort |
    tar --create --gzip --owner=0 --group=0 --files-from - --file "$out/$1-${version}-$(uname -m).tar.gz")
  if ! command -v dpkg-shlibdeps >/dev/null; then
    echo "dpkg-dev is not installed, so $1 has no .deb" >&2
    return
  fi
  architecture=$(dpkg --print-architecture)
  install -D /dev/null "$stage/debian/control"
  libraries=$(cd "$stage" && dpkg-shlibdeps -O --warnings=0 "$root$2" | sed 's/^shlibs:Depends=//')
  mkdir "$root/DEBIAN"
  cat >"$root/DEBIAN/control" <<CONTROL
Package: $1
Version: ${version}
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-The pgmi authors}${DEBEMAIL:+ <$DEBEMAIL>}
Section: database
Priority: optional
Depends: $libraries$3
Description: $4
CONTROL
  dpkg-deb --build --root-owner-group "$root" "$out/$1_${version}_$architecture.deb" >/dev/null
}

plugin=postgresql-$major-pgmi
scripts/install-plugin.sh "$stage/$plugin"
pack "$plugin" "$(installed_dir --pkglibdir)/pgmi_output.so" ", postgresql-$major" \
  "output plugin for pgmi, for PostgreSQL $major"

usr=$stage/pgmi/usr
"$target_dir/release/pgmi" write-manuals "$stage/manuals"
gzip --no-name --best "$stage"/manuals/*.1
install -D "$target_dir/release/pgmi" "$usr/bin/pgmi"
install -D -m 644 -t "$usr/share/man/man1" "$stage"/manuals/*.1.gz
install -D -m 644 "$stage/manuals/pgmi.bash" "$usr/share/bash-completion/completions/pgmi"
install -D -m 644 -t "$usr/share/zsh/vendor-completions" "$stage/manuals/_pgmi"
install -D -m 644 -t "$usr/share/fish/vendor_completions.d" "$stage/manuals/pgmi.fish"
install -D -m 644 -t "$usr/lib/systemd/system" packaging/pgmi@.service
install -D -m 644 -t "$usr/share/doc/pgmi" README.md CHANGELOG.md packaging/example.env packaging/pgmi.rules.yml
install -D -m 644 -t "$usr/share/doc/pgmi/docs" docs/*.md docs/*.svg
pack pgmi /usr/bin/pgmi "" "fast PostgreSQL-to-PostgreSQL replication"

ls "$out"
