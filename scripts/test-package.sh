#!/usr/bin/env bash
# Usage: PG_CONFIG=... test-package.sh RELEASE_COMMIT
# Outside the checkout, replicates a table with pgmi from the .deb files, from the tarballs, and
# from `cargo install --git`. Then upgrades the last release's packages under writes. The packages
# are unpacked into a temporary root, beside a copy of Debian's server, so nothing is installed on
# this system.
set -euo pipefail
source scripts/common.sh

checkout=$PWD
major=$(major_of "$PG_CONFIG")
bin=$("$PG_CONFIG" --bindir)
release=$(unpack_release "$1")
# An earlier release's own set-up could upgrade the server.
CARGO_TARGET_DIR=$release make -C "$release/source" --old-file=setup package PG_CONFIG="$PG_CONFIG" >/dev/null
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"

as_owner=()
((EUID != 0)) || as_owner=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
stop_server() {
  [[ ! -f $work/run/data/postmaster.pid ]] || "${as_owner[@]}" "$bin/pg_ctl" stop -s -m immediate -D "$work/run/data"
}
trap 'jobs -p | xargs --no-run-if-empty kill; stop_server; rm -rf "$work"' EXIT

export PGHOST=$work/run PGPORT=5432 PGUSER=postgres PGMI_SOURCE=dbname=postgres PGMI_TARGET=dbname=copy
sql() { "$bin/psql" -XAtq -v ON_ERROR_STOP=1 -d "$1" -c "$2"; }

# Usage: start_server ROOT
start_server() {
  local root=$1 option dir
  for option in --bindir --pkglibdir --sharedir; do
    dir=$root$(installed_dir "$option")
    mkdir -p "$dir"
    tar --create --exclude 'pgmi_output*' --exclude bitcode --dereference -C "$("$PG_CONFIG" "$option")" . | tar --extract -C "$dir"
  done
  rm -rf run && mkdir run && chown "$("${as_owner[@]}" id -u)" run
  "${as_owner[@]}" "$bin/initdb" --no-sync -A trust -U postgres -E UTF8 --locale=C run/data >/dev/null
  printf '%s\n' "wal_level = logical" "listen_addresses = ''" "unix_socket_directories = '$work/run'" >>run/data/postgresql.conf
  if grep -q output_plugin_libraries run/data/postgresql.conf; then
    echo "output_plugin_libraries = pgmi_output" >>run/data/postgresql.conf
  fi
  "${as_owner[@]}" "$bin/pg_ctl" start -s -p "$root$(installed_dir --bindir)/postgres" -l run/log -D "$work/run/data"
  sql postgres 'CREATE DATABASE copy'
}

# Usage: replicate ROOT CLIENT
replicate() {
  local client=$2
  start_server "$1"
  sql postgres 'CREATE EXTENSION pgmi_output; CREATE TABLE t AS SELECT generate_series(1, 1000) AS n;
    CREATE PUBLICATION everything FOR ALL TABLES'
  "$client" run --publication everything --copy-schema --until now
  sql postgres 'INSERT INTO t SELECT generate_series(1001, 2000); DROP EXTENSION pgmi_output'
  "$client" cutover --no-fence
  [[ $(sql copy 'SELECT count(*), sum(n) FROM t') == '2000|2001000' ]]
  stop_server
}

# Usage: unpack_deb PACKAGE ROOT
unpack_deb() {
  dpkg-deb --extract "$target_dir/package/$1_${version}_$(dpkg --print-architecture).deb" "$2"
}

# The steps of docs/install.md, while pgbench writes.
upgrade() {
  local client=$work/old/usr/bin/pgmi package load running before
  local run=("$client" run --publication everything --copy-schema)
  # A new copy would write this row again.
  local untouched='SELECT tableoid, xmin, ctid FROM untouched'
  for package in "postgresql-$major-pgmi" pgmi; do
    dpkg-deb --extract "$release/package/${package}_"*.deb old
  done
  # The last release packs the plugin under the folder of a server that is only unpacked.
  [[ -z ${PGMI_UNPACKED:-} ]] || cp -r "old$PGMI_UNPACKED/usr" old
  start_server "$work/old"
  "$bin/pgbench" --initialize --quiet postgres 2>/dev/null
  sql postgres 'CREATE EXTENSION pgmi_output; CREATE TABLE untouched AS SELECT 1 AS n; CREATE PUBLICATION everything FOR ALL TABLES'
  "${run[@]}" --until now
  before=$(sql copy "$untouched")
  "$bin/pgbench" --no-vacuum --client 2 --time 10 postgres >/dev/null &
  load=$!
  "${run[@]}" &
  running=$!
  sleep 3

  kill "$running"
  wait "$running"
  unpack_deb pgmi old
  unpack_deb "postgresql-$major-pgmi" old
  sql postgres 'ALTER EXTENSION pgmi_output UPDATE'
  "${run[@]}" 2>upgraded.log &
  running=$!

  wait "$load"
  "$client" verify
  kill "$running"
  wait "$running"
  cat upgraded.log
  [[ $("$client" --version) == "pgmi $version" ]]
  [[ $(sql postgres "SELECT extversion FROM pg_extension WHERE extname = 'pgmi_output'") == "$version" ]]
  [[ $(sql copy "$untouched") == "$before" ]]
  if grep -qi 'copied\|copying' upgraded.log; then return 1; fi
  stop_server
}

for package in "postgresql-$major-pgmi" pgmi; do
  unpack_deb "$package" deb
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

upgrade
echo "ok: the last release's packages are upgraded under writes"
