#!/usr/bin/env bash
# Prints the pg_config to use when none is given: that of the newest packaged server, or else of
# the one that apt would install, or else the one on the PATH.
set -uo pipefail

installed=$(find /usr/lib/postgresql -path '*/1[4-8]/bin/postgres' 2>/dev/null | sort | tail -n 1)
if [[ -n $installed ]]; then
  echo "${installed%/*}/pg_config"
elif command -v apt-cache >/dev/null; then
  major=$(apt-cache depends postgresql 2>/dev/null | sed -n 's/.*Depends: postgresql-\(1[4-8]\)$/\1/p')
  echo "/usr/lib/postgresql/${major:-15}/bin/pg_config"
else
  echo pg_config
fi
