#!/usr/bin/env bash
# Usage: server.sh MAJOR[.MINOR]
# Prints the pg_config of that version: Debian's if it is installed, or else conda-forge's,
# which is fetched on first use.
set -euo pipefail
source scripts/common.sh

if [[ -x /usr/lib/postgresql/$1/bin/postgres && -d /usr/include/postgresql/$1/server ]]; then
  echo "/usr/lib/postgresql/$1/bin/pg_config"
  exit
fi
prefix=$(private_folder)/$1
if [[ ! -x $prefix/bin/postgres ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "PostgreSQL $1 comes from conda-forge; install micromamba, or postgresql-server-dev-$1" >&2
    exit 1
  fi
  # The older builds do not ask for the time zone files themselves.
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "postgresql=$1" tzdata >&2
fi
echo "$prefix/bin/pg_config"
