#!/usr/bin/env bash
# Usage: test-package.sh PG_CONFIG
# Outside the checkout, replicates a table with pgmi from the .deb files, from the tarballs, and
# from `cargo install --git`. The packages are unpacked into a temporary root, beside a copy of
# Debian's server, so nothing is installed on this system.
set -euo pipefail
source scripts/common.sh

pg_config=$1
checkout=$PWD
major=$(major_of "$1")
bin=$("$1" --bindir)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"

as_owner=()
((EUID != 0)) || as_owner=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
stop_server() {
  [[ ! -f $work/run/data/postmaster.pid ]] || "${as_owner[@]}" "$bin/pg_ctl" stop -s -m immediate -D "$work/run/data"
}
trap 'stop_server; rm -rf "$work"' EXIT

# Usage: replicate ROOT CLIENT
replicate() {
  local root=$1 client=$2 dir
  for dir in "$bin" "$("$pg_config" --pkglibdir)" "$("$pg_config" --sharedir)"; do
    mkdir -p "$root$dir"
    tar --create --exclude 'pgmi_output*' --exclude bitcode --dereference -C "$dir" . | tar --extract -C "$root$dir"
  done
  rm -rf run && mkdir run && chown "$("${as_owner[@]}" id -u)" run
  "${as_owner[@]}" "$bin/initdb" --no-sync -A trust -U postgres -E UTF8 --locale=C run/data >/dev/null
  printf '%s\n' "wal_level = logical" "listen_addresses = ''" "unix_socket_directories = '$work/run'" >>run/data/postgresql.conf
  if grep -q output_plugin_libraries run/data/postgresql.conf; then
    echo "output_plugin_libraries = pgmi_output" >>run/data/postgresql.conf
  fi
  "${as_owner[@]}" "$bin/pg_ctl" start -s -p "$root$bin/postgres" -l run/log -D "$work/run/data"

  export PGHOST=$work/run PGPORT=5432 PGUSER=postgres PGMI_SOURCE=dbname=postgres PGMI_TARGET=dbname=copy
  sql() { "$bin/psql" -XAtq -v ON_ERROR_STOP=1 -d "$1" -c "$2"; }
  sql postgres 'CREATE DATABASE copy'
  sql postgres 'CREATE EXTENSION pgmi_output; CREATE TABLE t AS SELECT generate_series(1, 1000) AS n;
    CREATE PUBLICATION everything FOR ALL TABLES'
  "$client" run --publication everything --copy-schema --until now
  sql postgres 'INSERT INTO t SELECT generate_series(1001, 2000); DROP EXTENSION pgmi_output'
  "$client" cutover
  [[ $(sql copy 'SELECT count(*), sum(n) FROM t') == '2000|2001000' ]]
  stop_server
}

for package in "postgresql-$major-pgmi" pgmi; do
  dpkg-deb --extract "$target_dir/package/${package}_${version}_$(dpkg --print-architecture).deb" deb
  mkdir -p tar && tar --extract --file "$target_dir/package/$package-$version-$(uname -m).tar.gz" -C tar
done
diff --recursive deb tar
for file in share/man/man1/pgmi.1.gz share/bash-completion/completions/pgmi lib/systemd/system/pgmi@.service; do
  [[ -s deb/usr/$file ]]
done
replicate "$work/deb" "$work/deb/usr/bin/pgmi"
echo "ok: the packages replicate a table"

CARGO_TARGET_DIR=$target_dir/from-git cargo install --quiet --locked --git "file://$checkout" --root "$work/cargo" pgmi
replicate "$work/tar" "$work/cargo/bin/pgmi"
echo "ok: the client from git replicates a table"
